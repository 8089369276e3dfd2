"""Checkpoints: stored states of the lake, so that no one has to read the whole log."""

from contextlib import suppress

from buslake.errors import DamagedLakeError
from buslake.lake.log import encoding
from buslake.lake.log.keys import CHECKPOINTS, checkpoint_key, number_in
from buslake.lake.log.snapshot import Checkpoint, Snapshot
from buslake.storage.base import Store

CHECKPOINT_EVERY_COMMITS = 100
CHECKPOINT_EVERY_BYTES = 4 << 20


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store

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
            with suppress(FileNotFoundError, DamagedLakeError):
                return Snapshot(self.read(number), number)
        return Snapshot(Checkpoint(), 0)

    def is_due(self, known: Snapshot) -> bool:
        """Whether the log since the last checkpoint has grown long, or reaches back into format 1."""
        commits = known.number - known.base.number
        is_long = commits >= CHECKPOINT_EVERY_COMMITS or known.log_bytes >= CHECKPOINT_EVERY_BYTES
        return is_long or known.needs_format_1_records  # those have no second copy

    def write(self, head: Snapshot, keep_older: bool = True) -> Snapshot:
        """Store a state, and return it as based on the new checkpoint. One older one is kept, to fall back on."""
        checkpoint = head.fold()
        self._store.write(checkpoint_key(head.number), encoding.encode(checkpoint))
        stored = self.numbers()
        outdated = stored[:-2] if keep_older else [number for number in stored if number < head.number]
        for number in outdated:
            self._store.delete(checkpoint_key(number))
        return Snapshot(checkpoint, head.number)
