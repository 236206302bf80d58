"""What is checked and worked out before a run is queued."""
