"""Notebook objects to a payload, and results back."""
