"""The only modules that touch other libraries' private names, one per library.

tests/test_private_names.py fails by name when one of those moves.
"""
