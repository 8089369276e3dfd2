"""Lets DuckDB read files through Python: on an object store, for which its wheel has no extension."""

import io
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, Protocol

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class Files(Protocol):
    """Where a file system gets its bytes, by key."""

    def size(self, key: str) -> int: ...

    def read(self, key: str) -> bytes: ...

    def read_range(self, key: str, start: int, end: int) -> bytes: ...


class LakeFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Files never change, and the lake knows their sizes, so a small one costs a single request."""

    cachable = False

    def __init__(self, root: str, files: Files, fetched_whole_bytes: int) -> None:
        super().__init__()
        self.protocol, _, self._prefix = f"{root}/".partition("://")
        self._files = files
        self._fetched_whole_bytes = fetched_whole_bytes
        self._size_of: Callable[[str], int] = cache(files.size)
        self._read = lru_cache(64)(files.read)  # DuckDB opens a file for its footer, and again for its rows

    def _key(self, path: str) -> str:
        path = path.removeprefix(f"{self.protocol}://")
        if not path.startswith(self._prefix):
            raise FileNotFoundError(f"{path} is outside the lake")
        return path.removeprefix(self._prefix)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "size": self._size_of(self._key(path)), "type": "file"}

    def glob(self, path: str, **_: Any) -> list[str]:
        """The catalog names each file, with any special character in brackets."""
        return [re.sub(r"\[([*?[])\]", r"\1", path.removeprefix(f"{self.protocol}://"))]

    def modified(self, path: str) -> datetime:
        return datetime(2000, 1, 1, tzinfo=UTC)

    def cat_file(self, path: str, start: int, end: int, **_: Any) -> bytes:
        return self._files.read_range(self._key(path), start, end)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        if mode != "rb":
            raise PermissionError("a query cannot write to the lake")
        if (size := self.size(path)) <= self._fetched_whole_bytes:
            return io.BytesIO(self._read(self._key(path)))
        return AbstractBufferedFile(self, path, size=size, cache_type="none")
