"""The rules of a run's life. Nothing here reads a file, starts a process or looks at a clock. Start with states.py."""
