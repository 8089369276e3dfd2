"""The input folder: its logs, its databases and its control files."""
