"""The only modules that touch other libraries' private names, one per library.

tests/unit/test_private_names.py fails by name when one of those moves.
"""
