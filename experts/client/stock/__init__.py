"""Stock hivemind servers as members of a pool. Imported only for `hivemind_servers=True`."""
