"""File operations that hold up on a shared file system: appending, following, locking, and waiting out faults."""
