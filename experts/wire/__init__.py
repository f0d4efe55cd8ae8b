"""Frames of nested tensors, and the carriers that move them."""
