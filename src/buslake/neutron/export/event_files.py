"""Reads the stored events of some updates and times, a row group at a time.

DuckDB hands rows over at half the speed at which a capture stores them, so its SQL chooses only the pulses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from buslake.errors import ConflictError
from buslake.kernels import Integers
from buslake.lake.integrity import damage_error, find_faults
from buslake.lake.lake import Lake
from buslake.lake.log.records import DataFile, files_of
from buslake.lake.sql.remote_files import CHECKED_WHOLE_BYTES
from buslake.neutron.tables import EVENTS
from buslake.storage.base import Entry

NO_ID = -1
"""Stands for the id of an event that was sent without one."""
_BATCH = 1 << 17
_COLUMNS = ["update_id", "pulse_time", "source", "is_monitor", "tof_ns", "pixel_id"]


class RowGroup(NamedTuple):
    first_ns: int
    """None of its pulses is earlier."""
    key: str
    number: int
    footer: pq.FileMetaData


class StoredEvents(NamedTuple):
    """Some events, as they lie in a file. A burst is a stretch of them with one update, pulse and source."""

    tof_ns: Integers
    ids: Integers
    starts: Integers
    """Where each burst begins. The remaining fields have an entry per burst, too."""
    sizes: Integers
    pulse_ns: Integers
    update_ids: Integers
    sources: pa.DictionaryArray
    is_monitor: NDArray[np.bool_]
    """Whether it came on a monitor topic, or without ids."""


class EventFiles:
    """The files are those of the latest commit. Rows keep their update in a merge, so any later commit will do."""

    def __init__(self, lake: Lake, update_ids: Integers, first_ns: int, last_ns: int) -> None:
        self._lake = lake
        self._update_ids = update_ids
        self._span = first_ns, last_ns
        snapshot, self._staged = lake.snapshot_for_reading()
        self._files = {
            key: file
            for key, file in snapshot.items(files_of(EVENTS.folder)).items()
            if not file.span or _overlap(file.span, self._span)
        }

    def row_groups(self) -> list[RowGroup]:
        """Those that may hold wanted events, in the order of their first pulses."""
        store = self._lake.store
        checked = {key: self._as_checked(f) for key, f in self._files.items() if key not in self._staged}
        for key, fault in self._lake.still_faulty(find_faults(store, checked, trust_seals=True)).items():
            raise damage_error(store, key, fault)
        found = chain.from_iterable(store.each(self._row_groups_of, self._files))
        return sorted(found, key=lambda group: group[:3])

    def read(self, group: RowGroup) -> Iterator[StoredEvents]:
        with self._open(group.key, group.footer) as file:
            yield from map(_in_bursts, file.iter_batches(_BATCH, [group.number], _COLUMNS, use_threads=False))

    def _as_checked(self, file: DataFile) -> DataFile:
        """As in a query, a large file on a network is checked by its size alone."""
        is_hashed = self._lake.store.is_local or file.size <= CHECKED_WHOLE_BYTES
        return file if is_hashed else msgspec.structs.replace(file, digest="")

    def _row_groups_of(self, key: str) -> list[RowGroup]:
        with self._open(key) as file:
            footer = file.metadata
        groups = []
        for number in range(footer.num_row_groups):
            span = _bounds(footer, number, "pulse_time")
            lowest, highest = _bounds(footer, number, "update_id")
            is_wanted = ((self._update_ids >= lowest) & (self._update_ids <= highest)).any()
            if is_wanted and _overlap(span, self._span) and footer.row_group(number).num_rows:
                groups.append(RowGroup(span[0], key, number, footer))
        return groups

    @contextmanager
    def _open(self, key: str, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        store, place = self._lake.store, self._staged.get(key, key)
        with (
            self._lake.expecting(place, ConflictError(f"a writer has replaced {store.url(key)}")),
            pa.OSFile(store.url(place))
            if store.is_local
            else store.open_ranged(Entry(place, self._files[key].size, "")) as stream,
        ):
            yield pq.ParquetFile(
                stream, metadata=footer, read_dictionary=["source"], pre_buffer=not store.is_local
            )


def _in_bursts(batch: pa.RecordBatch) -> StoredEvents:
    updates, times, sources, is_monitor, tof_ns, ids = (batch[name] for name in _COLUMNS)
    if ids.null_count:
        is_monitor = pc.or_(is_monitor, ids.is_null())
        ids = ids.fill_null(NO_ID)
    pulse_ns, update_ids = times.view(pa.int64()).to_numpy(), updates.to_numpy()
    begins = np.ones(len(batch), bool)
    begins[1:] = pulse_ns[1:] != pulse_ns[:-1]
    others = [update_ids, sources.indices.to_numpy()]
    if is_monitor.true_count:
        others.append(is_monitor.to_numpy(zero_copy_only=False))
    for column in others:
        begins[1:] |= column[1:] != column[:-1]
    starts = np.flatnonzero(begins)
    return StoredEvents(
        tof_ns.to_numpy(),
        ids.to_numpy(),
        starts,
        np.diff(starts, append=len(batch)),
        pulse_ns[starts],
        update_ids[starts],
        sources.take(starts),
        is_monitor.take(starts).to_numpy(zero_copy_only=False),
    )


def _bounds(footer: pq.FileMetaData, number: int, column: str) -> tuple[int, int]:
    statistics = footer.row_group(number).column(footer.schema.names.index(column)).statistics
    if statistics is None or not statistics.has_min_max:
        return 0, 2**63 - 1
    return statistics.min_raw, statistics.max_raw


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return one[0] <= other[1] and other[0] <= one[1]
