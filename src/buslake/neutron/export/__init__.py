"""A run as a NeXus file."""
