"""Writing SQL."""

from collections.abc import Mapping

Columns = Mapping[str, str]
"""Column names with their DuckDB types."""


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def struct_of(columns: Columns) -> str:
    return "{" + ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in columns.items()) + "}"


def no_rows(columns: Columns) -> str:
    return f"SELECT {', '.join(f'NULL::{t} AS {identifier(n)}' for n, t in columns.items())} WHERE false"


def failing(message: str) -> str:
    """A SELECT that fails before any of its columns is looked for."""
    return f"FROM query(error({literal(message)}))"
