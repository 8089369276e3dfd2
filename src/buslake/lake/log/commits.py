"""The commit log: numbered records, each created only if absent, and checkpoints that sum them up."""

import itertools
import threading
from contextlib import suppress
from typing import TypeVar

import msgspec

from buslake.errors import BuslakeError, SettingsError
from buslake.lake.log.snapshot import FORMAT, Checkpoint, Commit, Snapshot
from buslake.storage.base import Store, transfers

COMMITS = "_lake/log"
CHECKPOINTS = "_lake/checkpoints"
COMMITS_PER_FOLDER = 1000
CHECKPOINT_EVERY_COMMITS = 100
CHECKPOINT_EVERY_BYTES = 4 << 20

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def commit_key(number: int) -> str:
    return f"{COMMITS}/{number // COMMITS_PER_FOLDER:07d}/{number:010d}.json"


def _checkpoint_key(number: int) -> str:
    return f"{CHECKPOINTS}/{number:010d}.msgpack"


class CommitLog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._head = Snapshot(Checkpoint(), 0)
        self._lock = threading.Lock()

    @property
    def known(self) -> Snapshot:
        """The latest state that this process has seen, without asking the store."""
        return self._head

    def head(self) -> Snapshot:
        """Catch up with other writers and return the latest state."""
        head = self._head
        # Commits before a checkpoint may be pruned, so a gap in the log does not prove that it ends there.
        listing = None if self.store.is_local or not head.number else transfers().submit(self.checkpoints)
        if listing:
            head = self._catch_up(head)
        if max(listing.result() if listing else self.checkpoints(), default=0) > head.base.number:
            head = self._catch_up(self._latest_checkpoint())
        elif not listing:
            head = self._catch_up(head)
        return self._advance(head)

    def _advance(self, head: Snapshot) -> Snapshot:
        """No lock is held while the store is asked, so another thread may have got further meanwhile."""
        with self._lock:
            if (head.number, head.base.number) > (self._head.number, self._head.base.number):
                self._head = head
            return self._head

    def _catch_up(self, head: Snapshot) -> Snapshot:
        window = 1 if self.store.is_local else 4
        while True:
            keys = [commit_key(head.number + step) for step in range(1, window + 1)]
            texts = list(
                itertools.takewhile(
                    lambda text: text is not None, self.store.each(self.store.read_if_present, keys)
                )
            )
            if texts:
                commits = [
                    self._decode(key, text or b"", Commit) for key, text in zip(keys, texts, strict=False)
                ]
                head = head.after(commits, sum(len(text or b"") for text in texts))
            if len(texts) < window:
                return head
            window = min(window * 6, 64)

    def read(self, number: int) -> Commit | None:
        text = self.store.read_if_present(commit_key(number))
        return None if text is None else self._decode(commit_key(number), text, Commit)

    def append(self, number: int, commit: Commit) -> bool:
        """Try to make `commit` the record with this number, and say whether it is.

        A request can succeed although its reply is lost, so the stored record decides. If OSError
        is raised, the outcome is still unknown.
        """
        failure: OSError | None = None
        try:
            if self.store.create(commit_key(number), msgspec.json.encode(commit)):
                return True
        except OSError as error:
            failure = error
        if stored := self.read(number):
            return stored.id == commit.id
        raise failure or OSError(f"{self.store.url(commit_key(number))}: another write is in flight")

    def checkpoint_if_due(self, number: int) -> None:
        """Write a checkpoint if the log since the last one, up to commit `number`, has grown long."""
        known = self._head
        if number - known.base.number < CHECKPOINT_EVERY_COMMITS and known.log_bytes < CHECKPOINT_EVERY_BYTES:
            return
        head = self.head()
        checkpoint = head.fold()
        self.store.write(_checkpoint_key(head.number), msgspec.msgpack.encode(checkpoint))
        self._advance(Snapshot(checkpoint, head.number))
        for old in self.checkpoints()[:-2]:
            self.store.delete(_checkpoint_key(old))

    def checkpoints(self) -> list[int]:
        names = (
            entry.key.rpartition("/")[2].removesuffix(".msgpack") for entry in self.store.walk(CHECKPOINTS)
        )
        return sorted(int(name) for name in names if name.isdecimal())

    def _latest_checkpoint(self) -> Snapshot:
        for _ in range(8):
            number = max(self.checkpoints(), default=0)
            with suppress(FileNotFoundError):  # a writer has made two newer ones meanwhile
                key = _checkpoint_key(number)
                return Snapshot(self._decode(key, self.store.read(key), Checkpoint), number)
        raise OSError(f"{self.store.url(CHECKPOINTS)}: the checkpoint that is listed cannot be read")

    def _decode(self, key: str, data: bytes, record: type[T]) -> T:
        decode = msgspec.json.decode if key.endswith(".json") else msgspec.msgpack.decode
        try:
            if (version := decode(data, type=_Versioned).format) > FORMAT:
                raise SettingsError(
                    f"{self.store.root} is a lake of format {version}, and this buslake reads up to "
                    f"format {FORMAT}; upgrade buslake"
                )
            return decode(data, type=record)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise BuslakeError(
                f"{self.store.url(key)} is damaged ({error}); restore it from a backup"
            ) from error
