"""A swarm on this machine, for tests, notebooks and the demo."""
