"""A decoder spread by its blocks."""
