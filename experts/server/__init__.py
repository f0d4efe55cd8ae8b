"""A process that hosts replicas on one device."""
