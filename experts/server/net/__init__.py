"""A server's connections, and what the requests on them mean."""
