"""Unpickles safely, whichever Python wrote the file and whoever it came from."""
