"""Calls Slurm's commands and reads what they print. Nothing here knows of a run's history."""
