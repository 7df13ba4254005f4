"""Experience as NumPy arrays: rollouts, the replay buffer with its storage and samplers, and datasets."""
