"""The one core under every kind of call. docs/architecture.md walks through it."""
