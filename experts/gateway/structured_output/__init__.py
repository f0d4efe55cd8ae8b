"""Holds an answer to a schema, or to the form of a tool call."""
