"""The parts of `scale.py`: real servers, the books of a server and of a client, the DHT, and links."""
