"""A section within a checkpoint: ranges of keys, each of which is read and rewritten by itself."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from isal import isal_zlib
from msgspec import Raw

from buslake.errors import DamagedLakeError

DELETED = Raw(b"null")

T = TypeVar("T")
ReadFile = Callable[[str], bytes]


class Records(NamedTuple):
    by_key: dict[str, Any]
    ranks: dict[str, int]
    """The order in which the keys came into their section."""

    def pack(self) -> bytes:
        ranks = [self.ranks[key] for key in self.by_key]
        return isal_zlib.compress(msgspec.json.encode(self.by_key) + b"\n" + msgspec.json.encode(ranks))


class Shard(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """The keys from `first` up to the next shard's. It holds at least one record."""

    first: str = ""
    recent: bytes = b""
    """The packed records and deletions that lie in the checkpoint itself. They override those of the file."""
    file: str = ""
    """The name of the file that holds the other records, if there is one. The fields below describe it."""
    count: int = 0
    last: str = ""
    summary: bytes = b""
    """What is often asked of the file's records, so that it need not be read."""

    def raw(self, key: str, section: str, read: ReadFile) -> Raw:
        """One record. What has to be unpacked for it stays so."""
        opened = self.__dict__
        if "_recent" not in opened:
            opened["_recent"] = unpack(self.recent, Raw, section)
        if key in opened["_recent"] or not self.file or key > self.last:
            return opened["_recent"].get(key, DELETED)  # type: ignore[no-any-return]
        if "_stored" not in opened:
            opened["_stored"] = unpack(read(self.file), Raw, section)
        return opened["_stored"].get(key, DELETED)  # type: ignore[no-any-return]


def index_of(shards: Sequence[Shard], key: str) -> int:
    return bisect_right(shards, key, lo=1, key=attrgetter("first")) - 1


@dataclass(frozen=True)
class Slice(Generic[T]):
    """One shard with the commits since its checkpoint: the keys from `first` up to `end`, if there is one."""

    section: str
    record: type[T]
    first: str
    end: str | None
    shard: Shard
    changes: Records
    read: ReadFile

    @cached_property
    def newer(self) -> Records:
        """The undecoded records and deletions that the shard's file does not have."""
        recent = _unpack_ranked(self.shard.recent, Raw, self.section)
        return Records(recent.by_key | self.changes.by_key, self.changes.ranks | recent.ranks)

    def newer_records(self) -> dict[str, T]:
        live = {key: raw for key, raw in self.newer.by_key.items() if raw != DELETED}
        return decode(msgspec.json.encode(live), dict[str, self.record], self.section)  # type: ignore[name-defined]

    def records(self) -> Records:
        """All of its records, oldest key first."""
        stored = _unpack_ranked(
            self.read(self.shard.file) if self.shard.file else b"", self.record, self.section
        )
        if self.shard.file:
            for key in self.deletions():
                stored.by_key.pop(key, None)
        return Records(stored.by_key | self.newer_records(), self.newer.ranks | stored.ranks)

    def deletions(self) -> list[str]:
        return [key for key, raw in self.newer.by_key.items() if raw == DELETED]

    def holds_records(self) -> bool:
        return self.shard.count > len(self.deletions()) or bool(self.records().by_key)

    def folded(self, leaves_file: bool) -> Iterator[Shard]:
        """The shard with its changes, unless nothing is left. If it leaves its file, no old record remains."""
        if leaves_file or not self.shard.file or len(self.deletions()) >= self.shard.count:
            if (records := self.records()).by_key:
                yield Shard(self.shard.first, records.pack())
        else:
            yield msgspec.structs.replace(self.shard, recent=self.newer.pack())


def unpack(packed: bytes, record: type[T], section: str) -> dict[str, T]:
    return decode(_texts(packed)[0], dict[str, record], section)  # type: ignore[valid-type]


def _unpack_ranked(packed: bytes, record: type[T], section: str) -> Records:
    if not packed:
        return Records({}, {})
    text, ranks = _texts(packed)
    records = decode(text, dict[str, record], section)  # type: ignore[valid-type]
    order = decode(ranks, list[int], section) if ranks else range(len(records))  # format 1 has no ranks
    return Records(records, dict(zip(records, order, strict=True)))


def _texts(packed: bytes) -> tuple[bytes, bytes]:
    text, _, ranks = (isal_zlib.decompress(packed) if packed else b"{}").partition(b"\n")
    return text, ranks


def decode(text: bytes | Raw, record: type[T], section: str) -> T:
    try:
        return msgspec.json.decode(text, type=record)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise DamagedLakeError(f"the lake's records in {section} are damaged: {error}") from error


def by_shard(shards: Sequence[Shard], changes: Mapping[str, Raw], first_rank: int) -> list[Records]:
    """Deal a section's changes out to its shards."""
    dealt = [Records({}, {}) for _ in shards]
    for rank, (key, raw) in enumerate(changes.items(), first_rank):
        share = dealt[index_of(shards, key)]
        share.by_key[key], share.ranks[key] = raw, rank
    return dealt
