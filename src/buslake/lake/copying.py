"""Reading stored files to count some of their rows, or to copy the others into a new file."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from buslake.errors import BuslakeError
from buslake.lake.integrity import damage_error, open_checked
from buslake.lake.log.records import FROM_FOREIGN, UNIQUE_ENDING, DataFile
from buslake.lake.parquet.arrow_writer import ArrowWriter, Encoding
from buslake.lake.parquet.rewrite import copy_rows, owned_rows, stored_schema
from buslake.lake.parquet.selection import FileSelection
from buslake.lake.staging import Staged, Staging
from buslake.storage.base import Entry, Store

_should_abandon: ContextVar[Callable[[], bool]] = ContextVar("should_abandon", default=lambda: False)


class CopyAbandonedError(BuslakeError):
    """A copy was given up on request, and has left nothing behind."""


@contextmanager
def abandoning_copies(when: Callable[[], bool]) -> Iterator[None]:
    """Have this thread's copies raise CopyAbandonedError as soon as a condition holds."""
    token = _should_abandon.set(when)
    try:
        yield
    finally:
        _should_abandon.reset(token)


class GroupwiseFile(pq.ParquetFile):  # type: ignore[misc]
    """Its batches end with each row group. A few thousand rows of histograms can fill the memory."""

    def iter_batches(self, **options: Any) -> Iterator[pa.RecordBatch]:
        for group in range(self.num_row_groups):
            yield from super().iter_batches(row_groups=[group], **options)


def read_columns(store: Store, key: str, file: DataFile, columns: set[str]) -> Iterator[tuple[str, pa.Table]]:
    """Some columns of a file, in slices that each have one owner. Nothing else of it is fetched."""
    try:
        with store.open_ranged(Entry(key, file.size, "")) as stream:
            yield from owned_rows(pq.ParquetFile(stream), file.parts, columns)
    except (pa.ArrowException, OSError, ValueError):
        open_checked(store, key, file).close()  # names the damage, if that is what it is
        raise


def count_selected(store: Store, key: str, selection: FileSelection) -> Counter[str]:
    """A file's selected rows by owner. Only the columns that decide it are read."""
    return selection.count(partial(read_columns, store, key, selection.file))


def copy_unselected(
    store: Store, staging: Staging, table: str, name: str, files: Sequence[tuple[str, FileSelection]]
) -> list[Staged]:
    """Stage one file with the rows that are not selected in some files of one schema, or none if no row is left.

    It is named after the stored file `name`. Each file is checked against its digest first.
    """
    key, first = files[0]

    def slices() -> Iterator[tuple[str, pa.Table]]:
        nonlocal key
        for key, selection in files:
            with open_checked(store, key, selection.file) as stream:
                for owner, rows in owned_rows(GroupwiseFile(stream), selection.file.parts):
                    if _should_abandon.get()():
                        raise CopyAbandonedError(f"the copy of {key} was abandoned")
                    kept = rows.filter(~selection.mask(owner, rows)) if selection else rows
                    yield owner, kept.cast(schema)

    staged: list[Staged] = []
    try:
        with open_checked(store, key, first.file) as stream:
            model = pq.ParquetFile(stream)
            schema = stored_schema(model)
            encoding = Encoding.of(model, is_foreign=not first.file.digest)
        begin = partial(ArrowWriter, schema=schema, encoding=encoding)
        is_foreign = any(not part.file.digest or f"{FROM_FOREIGN}-" in source for source, part in files)
        stem = _plain_name(table, name) + (FROM_FOREIGN if is_foreign else "")
        with staging.create(staged, table, stem, begin) as writer:
            copy_rows(slices(), writer)
    except pa.ArrowInvalid as error:  # another tool's file has no digest to give it away
        raise damage_error(store, key, "altered") from error
    return staged


def _plain_name(table: str, key: str) -> str:
    """The name that a stored file was created with: its key without the table and the unique ending."""
    name = UNIQUE_ENDING.sub("", key.removeprefix(f"{table}/")).removesuffix(".parquet")
    return re.sub(r"[^\w/-]", "_", name.removesuffix(FROM_FOREIGN), flags=re.ASCII)
