"""Looking after a lake that already holds data."""
