"""What a worker runs. Each kind has a `run(link)`."""
