"""Lets DuckDB read a lake on an object store, for which its wheel has no extension."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

_BLOCK_BYTES = 1 << 20


class LakeFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Files never change, and the lake knows their sizes, so a small one costs a single request."""

    cachable = False

    def __init__(
        self, root: str, size_of: Callable[[str], int], read: Callable[[str, int, int], bytes]
    ) -> None:
        super().__init__()
        self.protocol, _, self._prefix = f"{root}/".partition("://")
        self._size_of, self._read = cache(size_of), read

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
        return self._read(self._key(path), start, end)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> AbstractBufferedFile:
        if mode != "rb":
            raise PermissionError("a query cannot write to the lake")
        size = self.size(path)
        return AbstractBufferedFile(
            self, path, size=size, cache_type="all" if size <= _BLOCK_BYTES else "none"
        )
