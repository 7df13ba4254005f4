"""Rollouts, transitions and the replay buffer. NumPy only."""
