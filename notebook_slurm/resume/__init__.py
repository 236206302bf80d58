"""Saves the state that an exact resume needs and ordinary checkpoints leave out, for any training framework."""
