"""The swarm as an operator sees it: a live page, service discovery and metrics."""
