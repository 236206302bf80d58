"""Follows runs from the login side, without changing them."""
