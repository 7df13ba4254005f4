"""Workers are objects in other processes, such as actors and whole runs, which answer requests."""
