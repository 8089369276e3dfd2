"""Checkpoints: stored states of the lake, so that no one has to read the whole log.

A checkpoint holds small sections and recent changes itself, and names the files that hold the rest.
Those files are written first and deleted last, so a kill at any step leaves only files to spare.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

import xxhash
from msgspec import Raw

from buslake.errors import ConflictError, DamagedLakeError
from buslake.lake.log import encoding
from buslake.lake.log.keys import CHECKPOINTS, checkpoint_key, number_in
from buslake.lake.log.shard_files import ShardFiles
from buslake.lake.log.shards import Records, Shard
from buslake.lake.log.snapshot import FORMAT, Checkpoint, Section, Snapshot
from buslake.lake.log.summaries import summarise
from buslake.storage.base import Store

CHECKPOINT_EVERY_COMMITS = 100
CHECKPOINT_EVERY_BYTES = 4 << 20
RECENT_BYTES = 8 << 10
"""About how many packed bytes of a shard the checkpoint holds itself, before they go to the shard's file."""
SHARD_BYTES = 384 << 10
"""How many bytes of records a file holds at most, unless it is one record."""
GRACE_SECONDS = 3600
"""How long a file outlasts its use, for the work that began before then."""


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.files = ShardFiles(store)
        self.checks_files = False
        """Whether a checkpoint counts as sound only once all its files were read, and not when they are there."""

    def numbers(self) -> list[int]:
        return sorted(filter(None, (number_in(entry.key) for entry in self._store.walk(CHECKPOINTS))))

    def read(self, number: int) -> Checkpoint:
        key = checkpoint_key(number)
        checkpoint = encoding.decode(self._store.url(key), self._store.read(key), Checkpoint)
        if checkpoint.number != number:
            raise DamagedLakeError(f"{self._store.url(key)} holds another checkpoint; run buslake repair")
        return checkpoint

    def newest_sound(self, numbers: list[int]) -> Snapshot:
        """The newest of these that can be read, or else the empty state."""
        for number in reversed(numbers):
            with suppress(FileNotFoundError, DamagedLakeError, ConflictError):
                checkpoint = self.read(number)
                if self.checks_files:
                    self._store.each(lambda name: len(self.files.read(name)), checkpoint.files())
                if not self.files.absent(checkpoint.files()):
                    return self._opened(checkpoint)
        return Snapshot(Checkpoint(), 0)

    def is_due(self, known: Snapshot) -> bool:
        """Whether the log since the last checkpoint has grown long, or the state still rests on format 1."""
        commits = known.number - known.base.number
        is_long = commits >= CHECKPOINT_EVERY_COMMITS or known.log_bytes >= CHECKPOINT_EVERY_BYTES
        return is_long or known.needs_format_1_records or known.base.format < FORMAT

    def write(self, head: Snapshot, keep_older: bool = True) -> Snapshot:
        """Store a state, and return it as based on the new checkpoint.

        One older checkpoint is kept, to fall back on. Without `keep_older`, nothing of them remains.
        """
        now = int(time.time())
        checkpoint = head.fold()
        self._spill(checkpoint)
        if self.files.absent(checkpoint.files()):  # a sound checkpoint must not give way to this one
            raise ConflictError("the lake's checkpoint was replaced while the next was being written")
        if keep_older:
            retired = head.base.retired | dict.fromkeys({*head.base.files()} - {*checkpoint.files()}, now)
            checkpoint.retired = {name: at for name, at in retired.items() if at > now - GRACE_SECONDS}
        key, data = checkpoint_key(head.number), encoding.encode(checkpoint)
        if not (keep_older and self._store.create(key, data)):
            if keep_older and (others := self.newest_sound([head.number])).number:
                return others  # another writer was first, and only the files that it names will be kept
            self._store.write(key, data)
        stored = self.numbers()
        outdated = stored[:-2] if keep_older else [number for number in stored if number < head.number]
        for number in outdated:
            self._store.delete(checkpoint_key(number))
        self._sweep(checkpoint, now - GRACE_SECONDS, keep_older)
        return self._opened(checkpoint)

    def _opened(self, checkpoint: Checkpoint) -> Snapshot:
        checkpoint.read = self.files.reader(checkpoint.files())
        return Snapshot(checkpoint, checkpoint.number)

    def _spill(self, checkpoint: Checkpoint) -> None:
        """Give new files to the shards whose recent records have grown large."""
        state = Snapshot(checkpoint, checkpoint.number)
        sections: dict[str, list[Shard | Records]] = {}
        for name, shards in checkpoint.shards.items():
            if any(_is_full(name, shard) for shard in shards):
                parts = sections[name] = []
                for piece in state.slices(Section(name, Raw)):
                    parts += _split(piece.records()) if _is_full(name, piece.shard) else [piece.shard]
        new = [part for parts in sections.values() for part in parts if isinstance(part, Records)]
        files = iter(self.files.write(checkpoint.number, [part.pack() for part in new]))
        for name, parts in sections.items():
            checkpoint.shards[name] = [
                _stored(name, part, next(files)) if isinstance(part, Records) else part for part in parts
            ]

    def _sweep(self, written: Checkpoint, made_before: float, keep_older: bool) -> None:
        """Delete the files that no checkpoint names. New ones for a later checkpoint stay: it may be on its way."""
        if keep_older and not (written.files() or written.retired):
            return  # a small lake is spared the listing
        spare = self.files.made_before(made_before, 0 if keep_older else written.number)
        spare.difference_update(written.files(), written.retired)
        for number in self.numbers() if spare else []:
            with suppress(FileNotFoundError, DamagedLakeError):
                if number != written.number:
                    other, is_newer = self.read(number), number > written.number
                    spare -= {*other.files(), *(other.retired if is_newer and keep_older else ())}
        self.files.delete(spare)


def _is_full(section: str, shard: Shard) -> bool:
    """The limit differs from shard to shard, so that those which grow alike do not all reach it at once."""
    share = xxhash.xxh32_intdigest(f"{section} {shard.first}".encode()) / 2**32
    return len(shard.recent) > RECENT_BYTES * (0.5 + share)


def _split(records: Records) -> Iterator[Records]:
    """Cut records into ranges of keys of about equal size."""
    sizes = {key: len(key) + len(raw) for key, raw in records.by_key.items()}
    total = sum(sizes.values())
    count = -(-total // SHARD_BYTES)
    ranges: dict[int, list[str]] = {}
    done = 0
    for key in sorted(sizes):
        ranges.setdefault(done * count // total, []).append(key)
        done += sizes[key]
    for keys in ranges.values():
        keys.sort(key=records.ranks.__getitem__)
        yield Records({key: records.by_key[key] for key in keys}, records.ranks)


def _stored(section: str, records: Records, file: str) -> Shard:
    keys = records.by_key
    return Shard(min(keys), file=file, count=len(keys), last=max(keys), summary=summarise(section, records))
