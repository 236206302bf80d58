"""The `nbslurm` command."""
