"""`--auto`: which experts a server hosts."""
