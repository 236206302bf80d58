"""The process of each task that runs the user's work."""
