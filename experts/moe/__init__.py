"""A Mixture-of-Experts layer: a router here, and its experts on the swarm."""
