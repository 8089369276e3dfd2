"""The records that the lake keeps for every source, and the rules for names."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from buslake.lake.log.snapshot import EVERY_COMMIT, Section, Snapshot
from buslake.storage.base import Entry

FILES = "files/"
SOURCES = "sources/"
REJECTS = "_meta/rejects"
REJECT_COLUMNS = {
    "kind": "VARCHAR",
    "path": "VARCHAR",
    "reason": "VARCHAR",
    "line": "BIGINT",
    "topic": "VARCHAR",
    "partition": "INTEGER",
    "offset": "BIGINT",
    "bytes_lost": "BIGINT",
    "payload": "BLOB",
    "rejected_at": "TIMESTAMP",
}
UNIQUE_ENDING = re.compile(r"-([0-9a-f]{19,})\.parquet$")
"""How the key of every file that we write ends."""
FROM_FOREIGN = "_adopted"
"""Stands before that ending if the file was made from another tool's. It tells so even if the log is lost."""

Part = tuple[str, int]
"""A run of rows in a file: its owner (usually the id of an input) and its length."""


class DataFile(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable Parquet file. Its parts, end to end, are its rows."""

    size: int
    schema: str
    """A digest of the column names and types: files with the same one can be read as one."""
    parts: tuple[Part, ...]
    digest: str = ""
    """XXH3 of the bytes, or nothing for a file that another tool wrote."""
    span: tuple[int, int] | None = None
    """The least and greatest value of the table's time column, in that column's unit."""

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


class InputRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What became of the input at one path, as `meta.sources` shows it."""

    size: int
    stamp: str
    status: Literal["loaded", "partial", "duplicate", "rejected", "lost", "forgotten"]
    owner: str = ""
    """The owner of the rows that hold this input's content."""
    settings: str = ""
    """A digest of the settings it was read with; a reject is tried again when they change."""
    note: str = ""
    counts: dict[str, int | str] = {}
    """Values for the source's own columns of `meta.sources`."""
    run: str = ""
    """The run that read it, so that a retried step still reports what its first attempt committed."""
    stale: bool = False
    """Whether its rows come from an older database or decoder, and it could not be read again."""

    def matches(self, entry: Entry) -> bool:
        return self.size == entry.size and self.stamp == entry.stamp


class LastCommit(msgspec.Struct, frozen=True):
    """The latest commit of one kind of job."""

    time: str


LAST_COMMITS = Section(EVERY_COMMIT, LastCommit)


def files_of(table: str) -> Section[DataFile]:
    """The files of the table stored in a folder, by key."""
    return Section(FILES + table, DataFile)


class _Outline(msgspec.Struct, gc=False):
    size: int
    schema: str


def file_outlines(snapshot: Snapshot, table: str) -> dict[str, DataFile]:
    """A table's files with only their sizes and schemas."""
    pieces = (piece.records().by_key for piece in snapshot.slices(Section(FILES + table, _Outline)))
    return {key: DataFile(file.size, file.schema, ()) for files in pieces for key, file in files.items()}


def all_files(snapshot: Snapshot, tables: Iterable[str] | None = None) -> dict[str, DataFile]:
    """The files of some tables, or of all, by key."""
    chosen = snapshot.names(FILES) if tables is None else tables
    return {key: file for table in chosen for key, file in snapshot.items(files_of(table)).items()}


def table_of(key: str) -> str:
    """The table in whose folder a file lies, directly or in a day's folder."""
    return re.sub(r"(/\d{4}/\d\d/\d\d)?/[^/]*$", "", key)


def day_folder_of(key: str) -> str:
    """The `YYYY/MM/DD` folder in which a file lies, in a table that has such folders."""
    return "/".join(key.split("/")[-4:-1])


def sources_of(kind: str) -> Section[InputRecord]:
    """The inputs of one kind, by absolute path or URL."""
    return Section(SOURCES + kind, InputRecord)


def safe_name(text: str, limit: int = 120) -> str:
    """Reduce foreign text to letters, digits and underscores, for use as a folder or table name.

    Different texts can give the same name, so the caller must resolve collisions.
    """
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:limit] or "_"
