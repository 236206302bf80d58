"""The state that an exact resume needs and that ordinary checkpoints leave out. It knows no framework."""
