"""State that a checkpoint does not hold. Each part captures and restores one kind."""
