"""The commands around a run."""
