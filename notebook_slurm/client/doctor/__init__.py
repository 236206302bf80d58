"""`nbslurm doctor`: looks at this machine, then proves the rest with small jobs."""
