"""Holds every use of another library's private names, in one module per library.

tests/unit/test_private_names.py fails by name when one of those moves.
"""
