"""A run: its config, its loop, its folder, and what is done with it afterwards."""
