"""The lake's state at one commit: named sections, each a map from key to record.

A checkpoint keeps each section as its own compressed blob, and a snapshot opens only the sections
that it is asked for. That is why the cost of a job follows the tables it touches.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw

from buslake.errors import DamagedLakeError

FORMAT = 2
NO_CHECKSUM = "0" * 16
DELETED = Raw(b"null")
EVERY_COMMIT = "runs"
"""The section that every commit changes."""

T = TypeVar("T")
Changes = dict[str, dict[str, Raw]]


@dataclass(frozen=True)
class Section(Generic[T]):
    """The name of a section and the type of its records, which msgspec must be able to encode."""

    name: str
    record: type[T]


class Commit(msgspec.Struct, kw_only=True):
    """One entry of the log: the records it changes, and the file operations that publish it."""

    format: int
    id: str
    job: str
    time: str
    changes: Changes
    moves: list[tuple[str, str]]
    deletes: list[str]
    parent: str = ""
    """The id of the commit before it. Format 1 has none."""
    checksum: str = NO_CHECKSUM


class Checkpoint(msgspec.Struct, dict=True):
    format: int = FORMAT
    number: int = 0
    versions: dict[str, str] = {}
    sections: dict[str, bytes] = {}
    checksum: str = NO_CHECKSUM

    def __post_init__(self) -> None:
        self._opened: Changes = {}

    def check_sections(self) -> None:
        """Raise ValueError unless every section can be unpacked."""
        try:
            for packed in self.sections.values():
                zlib.decompress(packed)
        except zlib.error as error:
            raise ValueError(error) from error

    def open(self, name: str) -> Mapping[str, Raw]:
        if name not in self.sections:
            return {}
        if name not in self._opened:
            self._opened[name] = _decode(zlib.decompress(self.sections[name]), dict[str, Raw], name)
        return self._opened[name]


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint and the commits since. It never changes, so threads may share it."""

    base: Checkpoint
    number: int
    changes: Changes = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    log_bytes: int = 0
    needs_format_1_records: bool = False

    @property
    def id(self) -> str:
        """The id of the last commit, or nothing if there is none."""
        return self.version(EVERY_COMMIT)

    def get(self, section: Section[T], key: str) -> T | None:
        raw = self.raw(section.name, key)
        return None if raw == DELETED else _decode(raw, section.record, section.name)

    def items(self, section: Section[T]) -> dict[str, T]:
        """All records of a section, oldest key first."""
        text = msgspec.json.encode(self._merged(section.name))
        return _decode(text, dict[str, section.record], section.name)  # type: ignore[name-defined]

    def names(self, prefix: str) -> list[str]:
        """What follows the prefix in the name of each section that has it and holds a record."""
        found = sorted(name for name in {*self.base.sections, *self.changes} if name.startswith(prefix))
        return [name.removeprefix(prefix) for name in found if self._holds_records(name)]

    def version(self, name: str) -> str:
        """The id of the last commit that changed a section, or nothing if none did."""
        return self.versions.get(name) or self.base.versions.get(name, "")

    def raw(self, name: str, key: str) -> Raw:
        changed = self.changes.get(name, {})
        return changed[key] if key in changed else self.base.open(name).get(key, DELETED)

    def after(self, commits: list[Commit], size: int) -> "Snapshot":
        """The snapshot that follows when these commits, of `size` bytes in all, are applied."""
        changes, versions = dict(self.changes), dict(self.versions)
        for name in {name for commit in commits for name in commit.changes}:
            changes[name] = dict(changes.get(name, {}))
        for commit in commits:
            for name, records in commit.changes.items():
                changes[name].update(records)
                versions[name] = commit.id
        has_format_1 = self.needs_format_1_records or any(commit.format == 1 for commit in commits)
        return Snapshot(
            self.base, self.number + len(commits), changes, versions, self.log_bytes + size, has_format_1
        )

    def fold(self) -> Checkpoint:
        """This state as a checkpoint. Sections that did not change are carried over unopened."""
        sections = dict(self.base.sections)
        for name in self.changes:
            if records := self._merged(name):
                sections[name] = zlib.compress(msgspec.json.encode(records), 1)
            else:
                sections.pop(name, None)
        return Checkpoint(FORMAT, self.number, self.base.versions | self.versions, sections)

    def _merged(self, name: str) -> dict[str, Raw]:
        records = dict(self.base.open(name))
        for key, raw in self.changes.get(name, {}).items():
            if raw == DELETED:
                records.pop(key, None)
            else:
                records[key] = raw
        return records

    def _holds_records(self, name: str) -> bool:
        if name not in self.changes:
            return True
        return any(raw != DELETED for raw in self.changes[name].values()) or bool(self._merged(name))


def _decode(text: bytes | Raw, record: type[T], section: str) -> T:
    try:
        return msgspec.json.decode(text, type=record)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise DamagedLakeError(f"the lake's records in {section} are damaged: {error}") from error
