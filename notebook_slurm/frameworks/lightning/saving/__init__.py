"""Saves and restores the state of one Lightning fit."""
