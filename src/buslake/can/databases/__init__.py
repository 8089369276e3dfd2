"""Databases, such as DBC files: what the frames of a bus mean."""
