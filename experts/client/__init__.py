"""The side that calls: modules, autograd and failover."""
