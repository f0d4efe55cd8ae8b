"""The `experts` command: it parses, calls the library and prints."""
