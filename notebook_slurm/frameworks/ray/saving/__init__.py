"""Saves a sweep and resumes it, and decides which of its trials' files are kept."""
