"""A selection of `mqtt.messages`, written back out as a `.metadata` file."""

from functools import partial
from pathlib import Path

from duckdb import DuckDBPyConnection

from buslake import query
from buslake.errors import SettingsError
from buslake.jobs.summary import first_few
from buslake.lake.relations import literal

_AS_LINES = "FORMAT csv, HEADER false, QUOTE '', ESCAPE ''"


def export(lake: str, target: Path, trial: str | None = None, where: str | None = None) -> int:
    """Write the selected lines as they were read, file by file and in order, and return how many.

    `where` is the user's own SQL; `trial` is only ever text. A target that ends in `.gz` is gzipped.
    """
    # The line break keeps a comment at the end of the condition from swallowing the bracket.
    condition = f"({where}\n)" if where else "true"
    tables = f"mqtt.messages {'mqtt.trials meta.sources' if trial else ''} {condition}"
    return query.run(lake, tables, partial(_write, target, trial, condition))


def _write(target: Path, trial: str | None, condition: str, connection: DuckDBPyConnection) -> int:
    if trial:
        condition += f" AND {_trial_condition(connection, trial, condition)}"
    compression = "gzip" if target.suffix.lower() == ".gz" else "none"
    ((count,),) = connection.execute(
        f"COPY (SELECT raw FROM mqtt.messages WHERE {condition} ORDER BY file, line) "
        f"TO {literal(str(target))} ({_AS_LINES}, COMPRESSION {compression})"
    ).fetchall()
    return int(count)


def _trial_condition(connection: DuckDBPyConnection, trial: str, condition: str) -> str:
    """A trial is one file. Its replays and revisions keep its id, and must not be mixed in unasked."""
    name = literal(trial)
    by_name = (
        f"SELECT file FROM mqtt.trials WHERE trial = {name} UNION SELECT coalesce(copy_of, path) "
        f"FROM meta.sources WHERE path = {name} OR ends_with(path, '/' || {name})"
    )
    by_id = f"SELECT file FROM mqtt.trials WHERE trial_id = {name}"
    selected = f"(file IN ({by_name}) OR trial_id = {name} OR trial_id IS NULL AND file IN ({by_id}))"
    found = connection.execute(
        f"SELECT DISTINCT file FROM mqtt.messages WHERE {selected} AND {condition} ORDER BY file"
    ).fetchall()
    if not found:
        raise SettingsError(f"no message belongs to trial {trial!r}; mqtt.trials lists their ids and files")
    if len(found) > 1:
        files = first_few([file for (file,) in found])
        raise SettingsError(
            "\n".join([f"trial {trial!r} is in {len(found)} files; name one of them:", *files])
        )
    return f"file = {literal(found[0][0])} AND {selected}"
