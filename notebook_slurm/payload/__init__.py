"""Carries the notebook's objects to the job, and results back."""
