"""`job.steps`, which saves and resumes a loop that does not use Lightning."""
