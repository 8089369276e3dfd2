"""What a checkpoint notes of each shard's file, and the questions that this answers without reading it."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from buslake.lake.log.records import FILES, SOURCES, DataFile, InputRecord, files_of
from buslake.lake.log.shards import Records, Slice, decode
from buslake.lake.log.snapshot import Section, Snapshot
from buslake.storage.base import Entry


class Totals(NamedTuple):
    files: int
    rows: int
    size: int


class InputsSummary(msgspec.Struct, frozen=True, gc=False):
    listing: str
    """A digest of the paths, sizes and stamps."""
    first: str
    last: str
    statuses: dict[str, int]
    settings: list[str]
    """Those with which inputs were rejected."""
    texts: dict[str, list[str] | None]
    """The values of each text among the counts, or None if they hardly repeat."""


def summarise(section: str, records: Records) -> bytes:
    text = msgspec.json.encode(records.by_key)
    if section.startswith(FILES):
        return msgspec.json.encode(_totals(decode(text, dict[str, DataFile], section)))
    if section.startswith(SOURCES):
        return msgspec.json.encode(_summary(decode(text, dict[str, InputRecord], section)))
    return b""


def table_totals(snapshot: Snapshot, table: str) -> Totals:
    shares = []
    for piece in snapshot.slices(files_of(table)):
        if piece.shard.file and all(key > piece.shard.last for key in piece.newer.by_key):
            shares += [decode(piece.shard.summary, Totals, piece.section), _totals(piece.newer_records())]
        else:
            shares.append(_totals(piece.records().by_key))
    return Totals(*map(sum, zip((0, 0, 0), *shares, strict=True)))


def compare_listing(
    snapshot: Snapshot,
    section: Section[InputRecord],
    prefix: str,
    entries: Sequence[Entry],
    is_settled: Callable[[InputsSummary], bool],
) -> tuple[dict[Entry, InputRecord | None], Counter[str]]:
    """Look up the files of a folder, whose paths are their keys behind `prefix`. They must be sorted.

    Files that are all unchanged, and of whose summary `is_settled` holds, are only counted by status.
    The others are returned with their records.
    """
    found: dict[Entry, InputRecord | None] = {}
    settled: Counter[str] = Counter()
    start = 0
    for piece in snapshot.slices(section):
        end = len(entries)
        if piece.end is not None:
            end = bisect_left(entries, piece.end, start, key=lambda entry: prefix + entry.key)
        listed, start = entries[start:end], end
        if not listed:
            continue
        newer = piece.newer.by_key
        older = [entry for entry in listed if prefix + entry.key not in newer] if newer else listed
        summary = _summary_of(piece)
        if summary and older and summary.listing == _listing(prefix, older) and is_settled(summary):
            settled.update(summary.statuses)
            listed = [entry for entry in listed if prefix + entry.key in newer] if newer else []
            records = piece.newer_records()
        else:
            records = piece.records().by_key
        found |= {entry: records.get(prefix + entry.key) for entry in listed}
    return found, settled


def inputs_below(
    snapshot: Snapshot,
    section: Section[InputRecord],
    prefix: str,
    column: str,
    is_wanted: Callable[[str], bool],
) -> Iterator[tuple[str, InputRecord]]:
    """The inputs whose paths start with `prefix`, and that have a wanted text under `column` in their counts."""
    for piece in snapshot.slices(section):
        if (piece.end is not None and piece.end <= prefix) or piece.first[: len(prefix)] > prefix:
            continue
        summary = _summary_of(piece)
        texts = summary.texts.get(column, []) if summary else []
        records = (
            piece.records().by_key if texts is None or any(map(is_wanted, texts)) else piece.newer_records()
        )
        for path, record in records.items():
            if path.startswith(prefix) and column in record.counts and is_wanted(str(record.counts[column])):
                yield path, record


def _summary_of(piece: Slice[InputRecord]) -> InputsSummary | None:
    return decode(piece.shard.summary, InputsSummary, piece.section) if piece.shard.file else None


def _totals(files: dict[str, DataFile]) -> Totals:
    return Totals(len(files), sum(f.rows for f in files.values()), sum(f.size for f in files.values()))


def _summary(records: dict[str, InputRecord]) -> InputsSummary:
    texts: defaultdict[str, set[str]] = defaultdict(set)
    for record in records.values():
        for column, value in record.counts.items():
            if isinstance(value, str):
                texts[column].add(value)
    entries = sorted(Entry(path, record.size, record.stamp) for path, record in records.items())
    return InputsSummary(
        _listing("", entries),
        entries[0].key,
        entries[-1].key,
        Counter(str(record.status) for record in records.values()),
        sorted({record.settings for record in records.values() if record.status == "rejected"}),
        {name: sorted(found) if 2 * len(found) <= len(records) else None for name, found in texts.items()},
    )


def _listing(prefix: str, entries: Sequence[Entry]) -> str:
    keys, sizes, stamps = zip(*entries, strict=True)
    paths = prefix + f"\0{prefix}".join(keys)
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode((paths, sizes, stamps)))
