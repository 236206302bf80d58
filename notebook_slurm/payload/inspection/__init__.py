"""Looks into the user's objects and cells before they are sent, to say what they need or what is wrong."""
