"""Runs a Ray Tune sweep on a Ray cluster inside the job."""
