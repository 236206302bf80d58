"""The run folder's format, and the states derived from it."""
