"""Resolving a run's settings: files, recipes, the policy mapping and the memory check."""
