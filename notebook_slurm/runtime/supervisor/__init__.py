"""The first process of each task, which owns the signals and outlives the work."""
