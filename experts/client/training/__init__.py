"""The trainer's side of `sync` training. docs/training.md describes the commit."""
