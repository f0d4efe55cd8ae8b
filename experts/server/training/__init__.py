"""Replicas whose weights change."""
