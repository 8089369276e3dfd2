"""`buslake sql`: one query, or a prompt."""

from __future__ import annotations

import argparse
import io
import shutil
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from buslake.cli.job import Commands
from buslake.cli.output import whole_or_nothing
from buslake.errors import BuslakeError, SettingsError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_FORMATS = ("table", "csv", "json", "parquet")
_TABLE_ROWS = 1000


def register(commands: Commands) -> None:
    parser = commands.add_parser("sql", help="query the lake", description="Query the lake with DuckDB SQL.")
    parser.set_defaults(command=_run)
    parser.add_argument("lake", metavar="LAKE")
    parser.add_argument("query", metavar="QUERY", nargs="?", help="without one, read queries at a prompt")
    parser.add_argument("--format", choices=_FORMATS, help="default: by the suffix of FILE, else table")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the result here, not to standard output"
    )


def _run(options: argparse.Namespace) -> int:
    suffix = Path(options.output or "").suffix.lstrip(".").lower()
    form = options.format or (suffix if suffix in _FORMATS else "table")
    if form == "parquet" and not options.output and sys.stdout.isatty():
        raise SettingsError("Parquet is binary; give -o FILE")
    if options.query is None and sys.stdin.isatty():
        _prompt(options.lake, form)
    else:
        answer(
            options.lake, sys.stdin.read() if options.query is None else options.query, form, options.output
        )
    return 0


def answer(lake: str, sql: str, form: str = "table", output: str | None = None) -> None:
    """Print or save a query's result. Nothing is emitted until the whole result is at hand."""
    from buslake import query
    from buslake.lake.sql.zoned_times import without_zones

    sql = without_zones(sql)
    with whole_or_nothing(output) as result:
        query.run(lake, sql, lambda connection: _save(connection, sql, form, result))


def _save(connection: DuckDBPyConnection, sql: str, form: str, path: Path) -> None:
    rows = connection.sql(sql)
    if rows is None:  # a statement such as COPY
        path.write_bytes(b"")
    elif form == "table":
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
        with redirect_stdout(io.StringIO()) as text:
            rows.show(max_width=width, max_rows=_TABLE_ROWS, max_col_width=200)
        path.write_text(text.getvalue().rstrip() + "\n", encoding="utf-8")
    elif form == "json":
        _save_json(rows, path)
    elif form == "csv":
        rows.write_csv(str(path), header=True)
    else:
        rows.write_parquet(str(path), compression="zstd")


def _save_json(rows: DuckDBPyRelation, path: Path) -> None:
    """One array of objects. JSON has no NaN and no infinity, so those are null."""
    from buslake.lake.sql.relations import identifier

    columns = [
        f"{f'CASE WHEN isfinite(#{number}) THEN #{number} END' if str(kind) in ('DOUBLE', 'FLOAT') else f'#{number}'}"
        f" AS {identifier(name)}"
        for number, (name, kind) in enumerate(zip(rows.columns, rows.types, strict=True), 1)
    ]
    objects = rows.project(", ".join(columns)).set_alias("__row").project("to_json(__row)")
    separator = "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for batch in objects.to_arrow_reader(1 << 16):
            if batch.num_rows:
                file.write(separator + ",\n".join(batch[0].to_pylist()))
                separator = ",\n"
        file.write("\n]\n")


def _prompt(lake: str, form: str) -> None:
    """Each query sees the latest commit, so statements that define something are kept and run again."""
    import duckdb

    from buslake.lake.lake import Lake

    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() a history)

    Lake.existing(lake)
    print("End a query with a semicolon; Ctrl-D leaves. Try: FROM meta.tables;", file=sys.stderr)
    kept = pending = ""
    while True:
        try:
            pending += input("     ...> " if pending else "buslake> ") + "\n"
            if not pending.strip():
                pending = ""
            elif pending.rstrip().endswith(";"):
                sql, pending = pending, ""
                answer(lake, kept + sql, form)
                passing = (
                    duckdb.StatementType.SELECT,
                    duckdb.StatementType.EXPLAIN,
                    duckdb.StatementType.COPY,
                )
                kept += "".join(
                    f"{s.query};\n" for s in duckdb.extract_statements(sql) if s.type not in passing
                )
        except BuslakeError as error:
            print(error, file=sys.stderr)
        except KeyboardInterrupt:
            pending = ""
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
