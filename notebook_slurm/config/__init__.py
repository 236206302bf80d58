"""What the user can ask for: options, their values, settings files and the job's environment."""
