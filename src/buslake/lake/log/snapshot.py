"""The lake's state at one commit: named sections, each a map from key to record.

A checkpoint keeps each section in shards, and a snapshot opens only the shards that it is asked
for. That is why the cost of a job follows the records it touches.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw

from buslake.lake.log.shards import DELETED as DELETED
from buslake.lake.log.shards import ReadFile, Shard, Slice, by_shard, decode, index_of

FORMAT = 2
NO_CHECKSUM = "0" * 16
EVERY_COMMIT = "runs"
"""The section that every commit changes."""

T = TypeVar("T")
Changes = dict[str, dict[str, Raw]]


@dataclass(frozen=True)
class Section(Generic[T]):
    """The name of a section and the type of its records, which msgspec must be able to encode."""

    name: str
    record: type[T]


UNSCRUBBED = Section("lake/unscrubbed", list[str])
"""By the id of a commit that forgot, the sections whose earlier records are still to be overwritten."""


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
    """Format 1 has each section whole, in place of `shards`."""
    shards: dict[str, list[Shard]] = {}
    retired: dict[str, int] = {}
    """The files that earlier checkpoints had and that a reader may still want, with the time they went out of use."""
    checksum: str = NO_CHECKSUM

    def __post_init__(self) -> None:
        self.shards |= {name: [Shard(recent=packed)] for name, packed in self.sections.items()}
        self.read: ReadFile = dict[str, bytes]().__getitem__
        """Gives the bytes of a shard's file."""

    def check_sections(self) -> None:
        """Raise ValueError unless every section of format 1 can be unpacked."""
        try:
            for packed in self.sections.values():
                zlib.decompress(packed)
        except zlib.error as error:
            raise ValueError(error) from error

    def files(self) -> list[str]:
        """The names of its shards' files, in the order of the sections and keys."""
        return [shard.file for name in sorted(self.shards) for shard in self.shards[name] if shard.file]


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
        return None if raw == DELETED else decode(raw, section.record, section.name)

    def items(self, section: Section[T]) -> dict[str, T]:
        """All records of a section, oldest key first."""
        records: dict[str, T] = {}
        ranks: dict[str, int] = {}
        for piece in self.slices(section):
            found = piece.records()
            if piece.first == "" and piece.end is None:
                return found.by_key
            records |= found.by_key
            ranks |= found.ranks
        return {key: records[key] for key in sorted(records, key=ranks.__getitem__)}

    def slices(self, section: Section[T]) -> Iterator[Slice[T]]:
        """A section in ranges of keys, lowest first, for a caller that need not hold or decode all of it."""
        shards = self.base.shards.get(section.name) or [Shard()]
        changes = by_shard(shards, self.changes.get(section.name, {}), (self.base.number + 1) << 32)
        bounds = [shard.first for shard in shards[1:]]
        for first, end, shard, changed in zip(["", *bounds], [*bounds, None], shards, changes, strict=True):
            yield Slice(section.name, section.record, first, end, shard, changed, self.base.read)

    def names(self, prefix: str) -> list[str]:
        """What follows the prefix in the name of each section that has it and holds a record."""
        found = sorted(name for name in {*self.base.shards, *self.changes} if name.startswith(prefix))
        return [name.removeprefix(prefix) for name in found if self._holds_records(name)]

    def version(self, name: str) -> str:
        """The id of the last commit that changed a section, or nothing if none did."""
        return self.versions.get(name) or self.base.versions.get(name, "")

    def raw(self, name: str, key: str) -> Raw:
        if key in (changed := self.changes.get(name, {})):
            return changed[key]
        shards = self.base.shards.get(name)
        return shards[index_of(shards, key)].raw(key, name, self.base.read) if shards else DELETED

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
        """This state as a checkpoint. Shards that did not change are carried over unopened."""
        scrubbed = {name for names in self.items(UNSCRUBBED).values() for name in names}
        sections = dict(self.base.shards)
        for name in {*self.changes, *scrubbed}:
            shards: list[Shard] = []
            for piece in self.slices(Section(name, Raw)):
                leaves_file = name in scrubbed and bool(not piece.shard.file or piece.newer.by_key)
                shards += piece.folded(leaves_file) if leaves_file or piece.changes.by_key else [piece.shard]
            sections[name] = shards
        kept = {name: shards for name, shards in sections.items() if shards}
        checkpoint = Checkpoint(FORMAT, self.number, self.base.versions | self.versions, shards=kept)
        checkpoint.read = self.base.read
        return checkpoint

    def _holds_records(self, name: str) -> bool:
        if name not in self.changes or any(raw != DELETED for raw in self.changes[name].values()):
            return True
        return any(piece.holds_records() for piece in self.slices(Section(name, Raw)))
