"""The files that hold the bulk of large sections. Checkpoints share them, so each is stored twice."""

import errno
import math
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

import xxhash

from buslake.errors import ConflictError, DamagedLakeError
from buslake.lake.log.shards import ReadFile
from buslake.storage.base import Store, new_stamp, stamp_time

SHARDS = "_lake/shards"
_FOLDERS = (f"{SHARDS}/a", f"{SHARDS}/b")
_MOST_AHEAD = 32


class ShardFiles:
    """A file never changes. Its name is the time of its making, its first checkpoint and a digest of its bytes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._fetched: dict[str, bytes] = {}

    def write(self, checkpoint: int, contents: list[bytes]) -> list[str]:
        names = [f"{new_stamp()}-{checkpoint}-{xxhash.xxh3_64_hexdigest(data)}" for data in contents]
        copies = [(key, data) for name, data in zip(names, contents, strict=True) for key in _keys(name)]
        self._store.each(lambda copy: self._store.write(*copy), copies)
        return names

    def reader(self, names: list[str]) -> ReadFile:
        """Read the files of one checkpoint.

        On a network they are kept, and each one that is asked for brings more of those that follow it.
        """
        if self._store.is_local:
            return self.read
        fetched = self._fetched = {name: self._fetched[name] for name in names if name in self._fetched}
        ahead = 0

        def fetch(name: str) -> None:
            with suppress(OSError, ConflictError, DamagedLakeError):  # it may never be asked for
                fetched[name] = self.read(name)

        def read(name: str) -> bytes:
            nonlocal ahead
            if name not in fetched:
                following = (other for other in names[names.index(name) + 1 :] if other not in fetched)
                threads = [threading.Thread(target=fetch, args=(n,)) for n in islice(following, ahead)]
                ahead = min(ahead + 1, _MOST_AHEAD)
                for thread in threads:  # not the store's, since the caller may be one of those
                    thread.start()
                fetched[name] = self.read(name)
                for thread in threads:
                    thread.join()
            return fetched[name]

        return read

    def read(self, name: str) -> bytes:
        is_altered = False
        for key in _keys(name):
            if (data := self._read_copy(key)) is not None:
                if _is_sound(name, data):
                    return data
                is_altered = True
        if is_altered:
            raise DamagedLakeError(f"{self._store.url(key)} is damaged; run buslake repair")
        raise ConflictError(f"the lake's checkpoint was replaced, and {self._store.url(key)} is gone")

    def absent(self, names: Collection[str]) -> set[str]:
        """Those of which neither copy is there."""
        absent = set(names)
        for folder in _FOLDERS:
            if absent:
                absent -= {entry.key.rpartition("/")[2] for entry in self._store.walk(folder)}
        return absent

    def faults(self, name: str) -> Iterator[tuple[str, bool]]:
        """Each copy that is not sound, and whether it is there at all."""
        for key in _keys(name):
            data = self._read_copy(key)
            if data is None or not _is_sound(name, data):
                yield key, data is not None

    def mend(self, name: str) -> None:
        """Write a faulty copy again from the other."""
        for key, _ in self.faults(name):
            self._store.write(key, self.read(name))

    def made_before(self, time: float, checkpoint: int) -> set[str]:
        """Those that were made before a time, or for an earlier checkpoint than this."""
        names = {entry.key.rpartition("/")[2] for entry in self._store.walk(SHARDS)}
        return {name for name in names if stamp_time(name) < time or _made_for(name) < checkpoint}

    def delete(self, names: Collection[str]) -> None:
        self._store.each(self._store.delete, [key for name in names for key in _keys(name)])

    def _read_copy(self, key: str) -> bytes | None:
        """None if it is missing. One that its disk cannot give counts as altered."""
        try:
            return self._store.read_if_present(key)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return b""


def _keys(name: str) -> list[str]:
    return [f"{folder}/{name}" for folder in _FOLDERS]


def _made_for(name: str) -> float:
    found = re.search(r"-(\d+)-", name)
    return int(found[1]) if found else math.inf


def _is_sound(name: str, data: bytes) -> bool:
    return name.endswith(f"-{xxhash.xxh3_64_hexdigest(data)}")
