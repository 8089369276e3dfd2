"""From `.metadata` trial files to tables."""
