"""The parts of `adapters.py`: the training script, servers that are killed and restarted, and paced ones."""
