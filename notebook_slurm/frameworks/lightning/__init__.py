"""Runs a Lightning fit so that it can be saved between any two steps and resumed."""
