"""Log files, parsed into frames."""
