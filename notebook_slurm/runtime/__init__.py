"""What runs in the job around the user's work. docs/how-it-works.md shows the processes."""
