"""Relations in DuckDB: in memory for one query, or kept up to date in `buslake.duckdb`."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import duckdb
from msgspec import structs

from buslake.errors import DamagedLakeError
from buslake.lake.integrity import find_faults
from buslake.lake.lake import Lake
from buslake.lake.log.records import all_files, table_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.checked_files import CHECKED_WHOLE_BYTES, DAMAGED, DamagedFiles, RemoteFiles
from buslake.lake.sql.relations import Listing, Relation, Scanner, identifier, literal
from buslake.scratch import scratch_folder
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
    _synchronise(connection, lake, describe, checks_files=True)
    return connection


def open_copy(lake: Lake, describe: Describe) -> duckdb.DuckDBPyConnection:
    """A connection to a private, current copy of the mapping, which is quicker than making every view."""
    folder = tempfile.mkdtemp(prefix="buslake-", dir=scratch_folder())
    try:
        connection = _open_copy(lake, Path(folder, "lake.duckdb"))
        _synchronise(connection, lake, describe, checks_files=True)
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
                snapshot, count, changed = _synchronise(connection, lake, describe, checks_files=False)
                connection.execute("CHECKPOINT")
            if changed:
                lake.store.upload(path, MAPPING)
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            if os.strerror(errno.ENOSPC) in str(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), lake.store.url(MAPPING)) from error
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
        f"SET temp_directory = {literal(scratch_folder() + f'/buslake-{secrets.token_hex(8)}')}"
    )
    if not lake.store.is_local:
        _register(connection, lake.store.root, RemoteFiles(lake))
    return connection


def _register(connection: duckdb.DuckDBPyConnection, root: str, files: RemoteFiles | DamagedFiles) -> None:
    from buslake.storage.duckdb_filesystem import LakeFileSystem  # slow to import, and seldom needed on disk

    if not connection.filesystem_is_registered(root.partition("://")[0]):
        connection.register_filesystem(LakeFileSystem(root, files, CHECKED_WHOLE_BYTES))


def _open_copy(lake: Lake, path: Path) -> duckdb.DuckDBPyConnection:
    with suppress(FileNotFoundError, duckdb.Error):  # the mapping is disposable
        with lake.store.open(MAPPING) as stored, path.open("wb") as copy:
            shutil.copyfileobj(stored, copy, 1 << 20)
        return _open(lake, str(path))
    path.unlink(missing_ok=True)
    return _open(lake, str(path))


def _synchronise(
    connection: duckdb.DuckDBPyConnection, lake: Lake, describe: Describe, checks_files: bool
) -> tuple[Snapshot, int, bool]:
    """Make the database hold the described relations of the latest snapshot, rebuilding only stale ones.

    DuckDB reads a local file without us, so for a query those files are checked beforehand.
    """
    for _ in range(_ATTEMPTS * 4):
        scanner = Scanner(lake.store, *lake.snapshot_for_reading(), faults={})
        relations = describe(scanner.snapshot)
        with suppress(_OvertakenError):
            if checks_files and lake.store.is_local:
                scanner = _with_faults(connection, lake, scanner, relations)
            return scanner.snapshot, len(relations), _apply(connection, lake, scanner, relations)
    raise OSError(f"{lake.store.root}: files kept being replaced while their views were made")


def _with_faults(
    connection: duckdb.DuckDBPyConnection, lake: Lake, scanner: Scanner, relations: Sequence[Relation]
) -> Scanner:
    """A scanner that knows which files of some relations are damaged."""
    folders = {folder for relation in relations if relation.reads_files for folder in relation.folders}
    files = {
        key: file for key, file in all_files(scanner.snapshot, folders).items() if key not in scanner.staged
    }
    # As in a query, a large file on a network is checked by its size alone.
    large = {
        key for key, file in files.items() if not lake.store.is_local and file.size > CHECKED_WHOLE_BYTES
    }
    to_check = files | {key: structs.replace(files[key], digest="") for key in large}
    found = find_faults(lake.store, to_check, trust_seals=True)
    # Another tool may write its own file anew, and what it then holds is no damage.
    faults = {key: fault for key, fault in found.items() if fault != "altered" or files[key].digest}
    if lake.still_faulty(faults) != faults:
        raise _OvertakenError
    if faults:
        _register(connection, DAMAGED, DamagedFiles(lake))
    return replace(scanner, faults=faults)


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
    faults: defaultdict[str, list[str]] = defaultdict(list)
    for key, fault in sorted(scanner.faults.items()):
        faults[table_of(key)] += [key, fault]
    for relation in relations:
        inputs = [VERSION, lake.store.root, *scanner.staged, *relation.sections]
        inputs += map(scanner.snapshot.version, relation.sections)
        inputs += [text for folder in relation.folders for text in faults.get(folder, [])]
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
    except (duckdb.Error, DamagedLakeError):
        connection.rollback()
        if len(relations) == 1:
            _create_despite_damage(connection, lake, scanner, relations[0])
        else:
            for half in (relations[: len(relations) // 2], relations[len(relations) // 2 :]):
                _create_all(connection, lake, scanner, half, signatures)
    else:
        connection.commit()


def _create_despite_damage(
    connection: duckdb.DuckDBPyConnection, lake: Lake, scanner: Scanner, relation: Relation
) -> None:
    """Create a view around its damaged files, or else one that fails with the cause. Neither has a signature."""
    try:
        _create(connection, relation, relation.build(_with_faults(connection, lake, scanner, [relation])), "")
    except (duckdb.Error, DamagedLakeError) as error:
        if is_overtaken(lake, scanner.snapshot, error):
            raise _OvertakenError from error
        # A view must be valid when it is made. This one is only then, and later fails before any name is bound.
        choice = f"CASE WHEN getvariable('making') THEN 'SELECT 1' ELSE error({literal(cause(error))}) END"
        connection.execute("SET VARIABLE making = true")
        _create(connection, relation, f"FROM query({choice})", "")
        connection.execute("RESET VARIABLE making")


def cause(error: Exception) -> str:
    """An error's text without what DuckDB puts around ours: a Python traceback, or the view's SQL."""
    ours = re.search(r"the lake's file .*(repair|archived)|a writer has replaced .*", str(error))
    if ours:
        return ours[0]
    no_space = os.strerror(errno.ENOSPC)
    return f"{no_space}: the result could not be written" if no_space in str(error) else str(error)


def is_overtaken(lake: Lake, snapshot: Snapshot, error: Exception) -> bool:
    """Whether an error may have come from a writer that moved or removed a file after a snapshot was taken."""
    text = cause(error)
    names_a_file = re.search(r"\.(parquet|staged)\b", text) and not text.startswith("the lake's file")
    return bool(names_a_file) and (".staged" in text or lake.log.head().number != snapshot.number)


def _create(
    connection: duckdb.DuckDBPyConnection, relation: Relation, content: str | Listing, signature: str
) -> None:
    name = f"{identifier(relation.schema)}.{identifier(relation.name)}"
    if isinstance(content, str):
        connection.execute(f"CREATE VIEW {name} AS {content}; COMMENT ON VIEW {name} IS {literal(signature)}")
        return
    columns = ", ".join(f"{literal(column)}: {literal(kind)}" for column, kind in content.columns.items())
    with tempfile.TemporaryDirectory(prefix="buslake-", dir=scratch_folder()) as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_bytes(content.as_json())
        source = f"read_json({literal(str(rows))}, format='newline_delimited', columns={{{columns}}})"
        connection.execute(
            f"CREATE TABLE {name} AS FROM {source}; COMMENT ON TABLE {name} IS {literal(signature)}"
        )
