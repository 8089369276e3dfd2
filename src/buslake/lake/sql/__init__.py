"""The lake as DuckDB views."""
