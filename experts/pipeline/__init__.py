"""Chains of remote blocks: routes, micro-batches and sessions."""
