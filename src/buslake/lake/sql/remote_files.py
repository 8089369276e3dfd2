"""The lake's files as DuckDB reads them through Python. A query that needs a damaged one fails by its name."""

from contextlib import AbstractContextManager

import xxhash

from buslake.errors import BuslakeError
from buslake.lake.integrity import damage_error
from buslake.lake.lake import Lake
from buslake.lake.log.records import DataFile, files_of, table_of

CHECKED_WHOLE_BYTES = 1 << 20
"""A file on a network is fetched whole up to this size, and by ranges above it."""


class RemoteFiles:
    """Reads files on a network. One that is fetched whole is checked by its digest, and a larger one by its size."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._store = lake.store
        self._of_right_size: set[str] = set()

    def size(self, key: str) -> int:
        file = self._record(key)
        return file.size if file and file.digest else self._stored_size(key)

    def read(self, key: str) -> bytes:
        with self._naming_a_loss(key):
            data = self._store.read(key)
        if (file := self._record(key)) and file.digest not in ("", xxhash.xxh3_64_hexdigest(data)):
            raise damage_error(self._store, key, "altered")
        return data

    def read_range(self, key: str, start: int, end: int) -> bytes:
        if key not in self._of_right_size:
            if self._stored_size(key) != self.size(key):
                raise damage_error(self._store, key, "altered")
            self._of_right_size.add(key)
        with self._naming_a_loss(key):
            return self._store.read_range(key, start, end)

    def _record(self, key: str) -> DataFile | None:
        return self._lake.log.known.get(files_of(table_of(key)), key)

    def _stored_size(self, key: str) -> int:
        with self._naming_a_loss(key):
            return self._store.stat(key).size

    def _naming_a_loss(self, key: str) -> AbstractContextManager[None]:
        return self._lake.expecting(
            key, BuslakeError(f"a writer has replaced {self._store.url(key)}; connect again")
        )
