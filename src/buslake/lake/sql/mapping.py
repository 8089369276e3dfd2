"""Relations in DuckDB: in memory for one query, or kept up to date in `buslake.duckdb`."""

import hashlib
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import duckdb

from buslake.lake.lake import Lake
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Listing, Relation, Scanner, identifier, literal
from buslake.version import VERSION

MAPPING = "buslake.duckdb"
_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "storage_compatibility_version": "v1.0.0",
}
_ATTEMPTS = 4

Describe = Callable[[Snapshot], Sequence[Relation]]


class _OvertakenError(OSError):
    """A file went away while a view over it was being made."""


def open_in_memory(lake: Lake, describe: Describe) -> duckdb.DuckDBPyConnection:
    """A connection that holds just the relations described."""
    connection = _open(lake, ":memory:")
    _synchronise(connection, lake, describe)
    return connection


def open_copy(lake: Lake, describe: Describe) -> duckdb.DuckDBPyConnection:
    """A connection to a private, current copy of the mapping, which is quicker than making every view."""
    folder = tempfile.mkdtemp(prefix="buslake-")
    try:
        connection = _open_copy(lake, Path(folder, "lake.duckdb"))
        _synchronise(connection, lake, describe)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(connection, shutil.rmtree, folder, ignore_errors=True)
    return connection


def refresh(lake: Lake, describe: Describe, rebuild: bool = False) -> int:
    """Bring `buslake.duckdb` up to date, and return how many relations it holds.

    The new file is built beside the old one and swapped in, so an open reader blocks nothing. If
    the lake moved on meanwhile we may have overwritten a newer mapping, so we go round again.
    """
    for _ in range(_ATTEMPTS):
        path = lake.store.scratch()
        try:
            with _open(lake, str(path)) if rebuild else _open_copy(lake, path) as connection:
                snapshot, count, changed = _synchronise(connection, lake, describe)
                connection.execute("CHECKPOINT")
            if changed:
                lake.store.upload(path, MAPPING)
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise OSError(f"{lake.store.url(MAPPING)}: {error}") from error
        finally:
            path.unlink(missing_ok=True)
            Path(f"{path}.wal").unlink(missing_ok=True)
        if not changed or lake.log.head().number == snapshot.number:
            break
        rebuild = False
    return count


def _open(lake: Lake, database: str) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(database, config=_CONFIG)
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    connection.execute(
        f"SET temp_directory = {literal(tempfile.gettempdir() + f'/buslake-{secrets.token_hex(8)}')}"
    )
    if not lake.store.is_local:
        from buslake.storage.duckdb_filesystem import LakeFileSystem

        connection.register_filesystem(LakeFileSystem(lake.store.root, lake.size_of, lake.store.read_range))
    return connection


def _open_copy(lake: Lake, path: Path) -> duckdb.DuckDBPyConnection:
    with suppress(FileNotFoundError, duckdb.Error):  # the mapping is disposable
        with lake.store.open(MAPPING) as stored, path.open("wb") as copy:
            shutil.copyfileobj(stored, copy, 1 << 20)
        return _open(lake, str(path))
    path.unlink(missing_ok=True)
    return _open(lake, str(path))


def _synchronise(
    connection: duckdb.DuckDBPyConnection, lake: Lake, describe: Describe
) -> tuple[Snapshot, int, bool]:
    """Make the database hold the described relations of the latest snapshot, rebuilding only stale ones."""
    for _ in range(_ATTEMPTS * 4):
        scanner = Scanner(lake.store, *lake.snapshot_for_reading())
        relations = describe(scanner.snapshot)
        with suppress(_OvertakenError):
            return scanner.snapshot, len(relations), _apply(connection, lake, scanner, relations)
    raise OSError(f"{lake.store.root}: files kept being replaced while their views were made")


def _apply(
    connection: duckdb.DuckDBPyConnection, lake: Lake, scanner: Scanner, relations: Sequence[Relation]
) -> bool:
    # Each relation carries its signature as its comment, so the two cannot get out of step.
    held = {
        f"{schema}.{name}".lower(): (f"{kind} {identifier(schema)}.{identifier(name)}", comment)
        for kind, schema, name, comment in connection.execute(
            "SELECT 'VIEW', schema_name, view_name, comment FROM duckdb_views() WHERE NOT internal "
            "UNION ALL SELECT 'TABLE', schema_name, table_name, comment FROM duckdb_tables()"
        ).fetchall()
    }
    signatures: dict[str, str] = {}
    for relation in relations:
        inputs = [VERSION, lake.store.root, *scanner.staged, *relation.sections]
        inputs += map(scanner.snapshot.version, relation.sections)
        inputs += [signatures[name.lower()] for name in relation.needs]
        signatures[relation.full_name.lower()] = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    outdated = [name for name, (_, comment) in held.items() if comment != signatures.get(name)]
    missing = signatures.keys() - (held.keys() - outdated)
    stale = [relation for relation in relations if relation.full_name.lower() in missing]
    connection.begin()
    for name in outdated:
        connection.execute(f"DROP {held[name][0]}")
    for schema in {relation.schema for relation in stale}:
        connection.execute(f"CREATE SCHEMA IF NOT EXISTS {identifier(schema)}")
    connection.commit()

    def create(share: Sequence[Relation]) -> None:
        with connection.cursor() as cursor:
            _create_all(cursor, lake, scanner, share, signatures)

    # Making a view opens its first file, so it pays to make several at once, above all over a network.
    independent = [relation for relation in stale if not relation.needs]
    threads = min(len(independent) // 16 + 1, 4) if lake.store.is_local else min(len(independent), 16)
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        list(pool.map(create, [independent[start::threads] for start in range(threads)]))
    create([relation for relation in stale if relation.needs])
    return bool(outdated or stale)


def _create_all(
    connection: duckdb.DuckDBPyConnection,
    lake: Lake,
    scanner: Scanner,
    relations: Sequence[Relation],
    signatures: dict[str, str],
) -> None:
    """Create relations in one transaction. On failure halve it, so a lost file costs only its table."""
    connection.begin()
    try:
        for relation in relations:
            _create(connection, relation, relation.build(scanner), signatures[relation.full_name.lower()])
    except duckdb.Error as error:
        connection.rollback()
        if lake.log.head().number != scanner.snapshot.number:
            raise _OvertakenError from error
        if len(relations) == 1:
            message = f"{relations[0].full_name} cannot be read; run buslake verify. {error}"
            _create(
                connection, relations[0], f"SELECT NULL AS unreadable WHERE error({literal(message)})", ""
            )
        else:
            for half in (relations[: len(relations) // 2], relations[len(relations) // 2 :]):
                _create_all(connection, lake, scanner, half, signatures)
    else:
        connection.commit()


def _create(
    connection: duckdb.DuckDBPyConnection, relation: Relation, content: str | Listing, signature: str
) -> None:
    name = f"{identifier(relation.schema)}.{identifier(relation.name)}"
    if isinstance(content, str):
        connection.execute(f"CREATE VIEW {name} AS {content}; COMMENT ON VIEW {name} IS {literal(signature)}")
        return
    columns = ", ".join(f"{literal(column)}: {literal(kind)}" for column, kind in content.columns.items())
    with tempfile.TemporaryDirectory(prefix="buslake-") as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_bytes(content.as_json())
        source = f"read_json({literal(str(rows))}, format='newline_delimited', columns={{{columns}}})"
        connection.execute(
            f"CREATE TABLE {name} AS FROM {source}; COMMENT ON TABLE {name} IS {literal(signature)}"
        )
