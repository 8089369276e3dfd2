"""A store on a local or mounted disk."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from buslake.storage.base import Entry, OnError, Store, new_stamp, transfers

# A byte of a file name that is not UTF-8 cannot be stored as text, so in a key it is a private character.
_TO_KEY = {0xDC00 + byte: 0x10FF00 + byte - 0x80 for byte in range(0x80, 0x100)}
_TO_PATH = {private: surrogate for surrogate, private in _TO_KEY.items()}

_SYNCING_THREADS = 8
_MANY_FILES = 16
"""For so many, syncing the whole file system is quicker, although it also writes out other programs' files."""


def write_behind(path: Path) -> None:
    """Start writing a file to disk, and free the cache that holds what has arrived there.

    The same few pages then serve again and again, which costs far less than new ones, and little is left to sync.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_each(paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            _sync(path)


def _sync_file_system(folder: str) -> bool:
    """Sync all files beside a folder in one call, and say whether that worked. Only Linux can."""
    if sys.platform != "linux":
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return not ctypes.CDLL(None).syncfs(descriptor)
    finally:
        os.close(descriptor)


def _is_folder(item: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # `_entry` meets the same error, and reports it
        return item.is_dir()
    return False


def _entry(key: str, item: os.DirEntry[str], on_error: OnError | None) -> Entry | None:
    """The entry of a regular file, or None for anything else."""
    try:
        status = item.stat()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not item.is_symlink():
            return None  # another writer deleted it
        if on_error:
            on_error(key, error)
        elif not item.is_symlink():
            raise
        return None
    return Entry(key, status.st_size, str(status.st_mtime_ns)) if S_ISREG(status.st_mode) else None


class LocalStore(Store):
    """Files reach the disk before a commit names them, so a power cut is no worse than a kill."""

    is_local = True

    def __init__(self, location: str) -> None:
        self.root = Path(location).expanduser().resolve().as_posix()

    def walk(self, folder: str = "", after: str = "", on_error: OnError | None = None) -> Iterator[Entry]:
        top = f"{folder}/" if folder else ""
        pending = [top]
        seen: set[tuple[int, int]] = set()
        while pending:
            prefix = pending.pop()
            try:
                items = self._items(prefix, seen)
            except OSError as error:
                if not on_error or prefix == top:
                    raise
                on_error(prefix[:-1], error)
                continue
            for item in items:
                key = prefix + (item.name if item.name.isascii() else item.name.translate(_TO_KEY))
                if _is_folder(item):
                    holds_later_keys = f"{key}/" > after or after.startswith(f"{key}/")
                    if holds_later_keys and item.name != "lost+found":
                        pending.append(f"{key}/")
                elif key > after and (entry := _entry(key, item, on_error)):
                    yield entry

    def _items(self, prefix: str, seen: set[tuple[int, int]]) -> list[os.DirEntry[str]]:
        """What a folder holds. That is nothing if it has gone, or if a link has led to it a second time."""
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(self._path(prefix))
            if (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                with os.scandir(self._path(prefix)) as items:
                    return list(items)
        return []

    def stat(self, key: str) -> Entry:
        status = os.stat(self._path(key))
        return Entry(key, status.st_size, str(status.st_mtime_ns))

    def read(self, key: str) -> bytes:
        with open(self._path(key), "rb", buffering=0) as file:
            return file.readall()

    def read_range(self, key: str, start: int, end: int) -> bytes:
        with self.open(key) as file:
            end = min(end, os.fstat(file.fileno()).st_size)
            if start >= end:
                return b""
            file.seek(start)
            return file.read(end - start)

    def open(self, key: str) -> BinaryIO:
        return open(self._path(key), "rb")

    def open_ranged(self, entry: Entry) -> BinaryIO:
        return self.open(entry.key)

    def write(self, key: str, data: bytes) -> None:
        self.upload(self._draft(data), key)

    def create(self, key: str, data: bytes) -> bool:
        draft = self._draft(data)
        try:
            _sync(draft)
            os.link(draft, self._target(key))
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        _sync(os.path.dirname(self._path(key)))
        return True

    def scratch(self) -> Path:
        return Path(self._target(f"_staging/{new_stamp()}.draft"))

    def in_place(self, key: str) -> Path:
        return Path(self._target(key))

    def sync(self, keys: Sequence[str]) -> None:
        paths = [self._path(key) for key in keys]
        if len(paths) < _MANY_FILES or not _sync_file_system(os.path.dirname(paths[0])):
            shares = [paths[first::_SYNCING_THREADS] for first in range(min(len(paths), _SYNCING_THREADS))]
            list(transfers().map(_sync_each, shares))

    def upload(self, path: Path, key: str) -> None:
        _sync(path)
        os.replace(path, self._target(key))

    def move(self, key: str, target: str) -> None:
        try:
            os.replace(self._path(key), self._path(target))
        except FileNotFoundError:
            os.replace(self._path(key), self._target(target))

    def delete(self, key: str) -> None:
        Path(self._path(key)).unlink(missing_ok=True)

    def _path(self, key: str) -> str:
        return self.url(key if key.isascii() else key.translate(_TO_PATH))

    def _target(self, key: str) -> str:
        path = self._path(key)
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(folder, exist_ok=True)
        return path

    def _draft(self, data: bytes) -> Path:
        path = self.scratch()
        try:
            path.write_bytes(data)
        except OSError as error:
            path.unlink(missing_ok=True)
            error.filename = error.filename or self.root
            raise
        return path
