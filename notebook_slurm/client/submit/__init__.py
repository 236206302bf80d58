"""Turns each kind of work into a run folder and a job."""
