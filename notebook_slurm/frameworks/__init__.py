"""What is particular to one training library. Each keeps that library's private names in private.py."""
