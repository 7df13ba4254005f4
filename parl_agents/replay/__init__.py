"""The replay buffer. NumPy only."""
