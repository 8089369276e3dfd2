"""The seam between the lake and where its bytes live."""

from __future__ import annotations

import errno
import math
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

OnError = Callable[[str, OSError], None]
"""Told of each key or folder that a listing passes over, and why."""

_AHEAD_BYTES = 24 << 20


class Entry(NamedTuple):
    """A stored file. `stamp` is its modification time or ETag, so it changes when the content does."""

    key: str
    size: int
    stamp: str


def may_hide_files(error: OSError) -> bool:
    """Whether what `walk` could not list may be a folder, and not only an odd key or a broken link."""
    return error.errno not in (errno.EINVAL, errno.ENOENT, errno.ELOOP)


def new_stamp() -> str:
    """A unique name that tells when it was made."""
    return f"{int(time.time()):08x}{secrets.token_hex(5)}"


def stamp_time(name: str) -> float:
    """The time in a name that starts with a stamp. Other names give infinity, so they never expire."""
    return int(name[:8], 16) if re.match(r"[0-9a-f]{18}", name) else math.inf


@cache
def transfers() -> ThreadPoolExecutor:
    """Threads that wait on storage, so that the threads that decode need not."""
    return ThreadPoolExecutor(64, thread_name_prefix="buslake-storage")


class Store(ABC):
    """Files under one root, addressed by keys with forward slashes.

    A missing file raises FileNotFoundError, and one that is denied or archived PermissionError. Wrong
    credentials, a missing bucket and a bucket that may not be listed or changed raise SettingsError.
    Any other failure raises OSError, which jobs retry.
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
        """Read a file into any kind of buffer. The reader copies it, so that its thread reuses the memory."""
        return self.read(key)

    def exists(self, key: str) -> bool:
        try:
            self.stat(key)
        except FileNotFoundError:
            return False
        return True

    def read_if_present(self, key: str) -> bytes | None:
        try:
            return self.read(key)
        except FileNotFoundError:
            return None

    def in_place(self, key: str) -> Path | None:
        """The path at which a file can be built under its key, if there is one. `sync` makes it durable."""
        return None

    def sync(self, keys: Sequence[str]) -> None:  # noqa: B027 (only a disk has such files)
        """Make files durable that were built in place. Any that have gone are passed over."""

    @abstractmethod
    def walk(self, folder: str = "", after: str = "", on_error: OnError | None = None) -> Iterator[Entry]:
        """Every file below a folder whose key sorts after `after`, in no set order. A missing folder has none.

        `on_error` is told of what is passed over. Without it, a subfolder that cannot be listed raises, and
        broken links and keys that cannot be addressed are skipped. A failure of `folder` itself always raises.
        """

    @abstractmethod
    def stat(self, key: str) -> Entry: ...

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def read_range(self, key: str, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, or up to the file's end if that comes first. There may be none."""

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A seekable reader, for files too large to hold."""

    @abstractmethod
    def open_ranged(self, entry: Entry) -> BinaryIO:
        """A seekable reader that fetches only what is read, for a footer or a header.

        On a network each read is a request, so use `open` to read a whole file.
        """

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
    def move(self, key: str, target: str) -> None:
        """Give a file another key, replacing any file there. The source goes only once the target is whole.

        A missing source raises FileNotFoundError, as it may for the losers when several move one file.
        """

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a file if it is there."""
