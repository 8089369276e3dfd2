"""From frames to tables: matching each to its message, joining transfers and decoding signals."""
