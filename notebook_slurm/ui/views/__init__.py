"""What a run looks like, worked out once for the panel and the command line."""
