"""The one process of an attempt that reads requests and tells the ranks when to save and to end."""
