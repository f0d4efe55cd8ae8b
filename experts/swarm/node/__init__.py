"""A DHT node: starting and ending its processes, and talking to them."""
