"""Where a job runs: on Slurm, on this machine, or in a session."""
