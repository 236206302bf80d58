"""What a worker runs. Each kind of work has a `run(link)`, and all but a session have a `check` for `--check`."""
