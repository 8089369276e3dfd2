"""The seam between the lake and where its bytes live."""

from __future__ import annotations

import math
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AHEAD_BYTES = 24 << 20


class Entry(NamedTuple):
    """A stored file. `stamp` is its modification time or ETag, so it changes when the content does."""

    key: str
    size: int
    stamp: str


def new_stamp() -> str:
    """A unique name that tells when it was made."""
    return f"{int(time.time()):08x}{secrets.token_hex(5)}"


def stamp_time(name: str) -> float:
    """When a name that starts with a stamp was made. Any other name is never old."""
    return int(name[:8], 16) if re.match(r"[0-9a-f]{18}", name) else math.inf


@cache
def transfers() -> ThreadPoolExecutor:
    """Threads that wait on storage, so that the threads that decode need not."""
    return ThreadPoolExecutor(64, thread_name_prefix="buslake-storage")


class Store(ABC):
    """Files under one root, addressed by keys with forward slashes.

    A missing file raises FileNotFoundError. Any other failure raises OSError, which jobs retry.
    """

    root: str
    is_local: bool

    def url(self, key: str) -> str:
        return f"{self.root.rstrip('/')}/{key}"

    def each(self, action: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply a storage call to many items, overlapping the calls where each one waits on a network."""
        return [action(item) for item in items] if self.is_local else list(transfers().map(action, items))

    def read_ahead(self, entries: Iterable[Entry]) -> Iterator[Callable[[], bytes]]:
        """For each file in turn, a call that gives its bytes. On a network the next few are fetched ahead."""
        if self.is_local:
            return (partial(self.read, entry.key) for entry in entries)
        queued = deque(entries)
        started: deque[tuple[int, Future[Any]]] = deque()

        def start_more() -> None:
            while queued and len(started) < 32 and sum(size for size, _ in started) < _AHEAD_BYTES:
                entry = queued.popleft()
                started.append((entry.size, transfers().submit(self._fetch, entry.key)))

        def reads() -> Iterator[Callable[[], bytes]]:
            while started:
                yield partial(lambda fetched: bytes(fetched.result()), started.popleft()[1])
                start_more()

        start_more()
        return reads()

    def _fetch(self, key: str) -> Any:
        """A file as any buffer. Copying it is left to the reader, whose thread then reuses the memory."""
        return self.read(key)

    def read_if_present(self, key: str) -> bytes | None:
        try:
            return self.read(key)
        except FileNotFoundError:
            return None

    @abstractmethod
    def walk(self, folder: str = "", after: str = "") -> Iterator[Entry]:
        """Every file below a folder whose key sorts after `after`, in no set order. A missing folder has none."""

    @abstractmethod
    def stat(self, key: str) -> Entry: ...

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def read_range(self, key: str, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, or up to the file's end if that comes first."""

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A seekable reader, for files too large to hold."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Store a small file, whole or not at all."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Like `write`, unless the key exists. Of several racing callers exactly one gets True."""

    @abstractmethod
    def scratch(self) -> Path:
        """A local path at which to build a file for `upload`."""

    @abstractmethod
    def upload(self, path: Path, key: str) -> None:
        """Store a finished scratch file durably, and consume it."""

    @abstractmethod
    def move(self, key: str, target: str) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a file if it is there."""
