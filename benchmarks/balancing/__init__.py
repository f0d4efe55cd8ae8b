"""The parts of `balance.py`: scenarios, a simulator, rival policies, and runs on real processes."""
