"""Faster ways to run a model on a CPU when no gradient is needed. They agree to rounding."""
