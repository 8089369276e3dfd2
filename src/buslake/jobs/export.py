"""A selection of `mqtt.messages`, written back out as a `.metadata` file."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from duckdb import DuckDBPyConnection

from buslake import query
from buslake.errors import SettingsError
from buslake.jobs.summaries.base import first_few
from buslake.lake.sql.relations import literal

_AS_LINES = "FORMAT csv, HEADER false, QUOTE '', ESCAPE '', USE_TMP_FILE false"
_SORTED_LINES = 100_000


def export(lake: str, target: Path, trial: str | None = None, where: str | None = None) -> int:
    """Write the selected lines as they were read, file by file and in order, and return how many.

    `where` is the user's own SQL; `trial` is only ever text. A target that ends in `.gz` is gzipped.
    """
    # The line break keeps a comment at the end of the condition from swallowing the bracket.
    condition = f"({where}\n)" if where else "true"
    if trial:
        condition += f" AND {_belongs_to(trial)}"
    counts = f"SELECT file, count(*) FROM mqtt.messages WHERE {condition} GROUP BY file ORDER BY file"
    return query.run(lake, counts, partial(_write, target, trial, condition, counts))


def _belongs_to(trial: str) -> str:
    name = literal(trial)
    by_name = (
        f"SELECT file FROM mqtt.trials WHERE trial = {name} UNION SELECT coalesce(copy_of, path) "
        f"FROM meta.sources WHERE path = {name} OR ends_with(path, '/' || {name})"
    )
    by_id = f"SELECT file FROM mqtt.trials WHERE trial_id = {name}"
    return f"(file IN ({by_name}) OR trial_id = {name} OR trial_id IS NULL AND file IN ({by_id}))"


def _write(
    target: Path, trial: str | None, condition: str, counts: str, connection: DuckDBPyConnection
) -> int:
    connection.execute("SET parquet_metadata_cache = true")
    files = connection.execute(counts).fetchall()
    if trial and not files:
        raise SettingsError(f"no message belongs to trial {trial!r}; mqtt.trials lists their ids and files")
    if trial and len(files) > 1:  # its replays and revisions keep its id, and must not be mixed in unasked
        names = first_few([file for file, _ in files])
        raise SettingsError(
            "\n".join([f"trial {trial!r} is in {len(files)} files; name one of them:", *names])
        )
    options = f"{_AS_LINES}, COMPRESSION {'gzip' if target.suffix.lower() == '.gz' else 'none'}"
    piece, total = target.with_name(f"{target.name}.piece"), 0
    for number, some_files in enumerate(_file_ranges(files)):
        lines = f"SELECT raw FROM mqtt.messages WHERE {some_files} AND {condition} ORDER BY file, line"
        path = literal(str(piece if number else target))
        total += connection.execute(f"COPY ({lines}) TO {path} ({options})").fetchall()[0][0]
        if number:
            with piece.open("rb") as source, target.open("ab") as sink:
                shutil.copyfileobj(source, sink, 1 << 20)
            piece.unlink()
    return total


def _file_ranges(files: list[tuple[str, int]]) -> Iterator[str]:
    """Conditions that each take a few files. A sort holds all its lines, so a whole study is too much."""
    first = held = 0
    for index, (file, lines) in enumerate(files):
        held += lines
        if index + 1 == len(files) or held + files[index + 1][1] > _SORTED_LINES:
            yield f"file BETWEEN {literal(files[first][0])} AND {literal(file)}"
            first, held = index + 1, 0
    if not files:
        yield "false"
