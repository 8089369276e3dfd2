"""The loop that commits a stream, and keeps track of its runs."""
