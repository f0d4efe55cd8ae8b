"""Whose turn it is on the device, and how long work takes."""
