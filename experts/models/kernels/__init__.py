"""Faster ways to run a model in bfloat16 on a CPU when no gradient is needed. They agree to rounding."""
