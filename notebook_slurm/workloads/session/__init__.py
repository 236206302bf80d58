"""A session: a worker that hands runs, one at a time, to a process that has the libraries imported."""
