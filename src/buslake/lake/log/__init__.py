"""The commit log, and the state of the lake that it adds up to."""
