"""From an operator's words to measured replicas."""
