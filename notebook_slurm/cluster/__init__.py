"""Options, settings, and the commands that put a job on Slurm or on this machine."""
