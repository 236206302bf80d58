"""The checks of `nbslurm doctor`, which looks at this machine and then tries the cluster with small jobs."""
