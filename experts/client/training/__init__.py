"""The trainer's side of `sync` training. docs/internals.md describes the commit."""
