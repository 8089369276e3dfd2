"""Reads the stored events of some updates and times, a row group at a time.

DuckDB hands rows over at half the speed at which a capture stores them, so its SQL chooses only the pulses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from buslake.errors import ConflictError
from buslake.kernels import Integers, i64, inlined, kernel, workspace
from buslake.lake.integrity import damage_error, find_faults
from buslake.lake.lake import Lake
from buslake.lake.log.records import DataFile, files_of
from buslake.lake.sql.remote_files import CHECKED_WHOLE_BYTES
from buslake.neutron.export.run import as_numpy
from buslake.neutron.tables import EVENTS
from buslake.storage.base import Entry

NO_ID = -1
"""Stands for the id of an event that was sent without one."""
_BATCH = 1 << 17
_BLOCK = 128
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
    source_names: list[str]
    starts: Integers
    """Where each burst begins. The remaining fields have an entry per burst, too."""
    sizes: Integers
    pulse_ns: Integers
    update_ids: Integers
    sources: NDArray[Any]
    """A place in `source_names`."""
    is_monitor: NDArray[Any]
    """1 if it was stored as a monitor's, or has no ids."""


class EventFiles:
    """The files are those of the latest commit. Rows keep their update in a merge, so any later commit will do."""

    def __init__(self, lake: Lake, update_ids: Integers, first_ns: int, last_ns: int) -> None:
        self._lake = lake
        self.is_local = lake.store.is_local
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
    updates, times, sources, flags, tof_ns, ids = (batch[name] for name in _COLUMNS)
    if ids.null_count:
        flags, ids = pc.or_(flags, ids.is_null()), ids.fill_null(NO_ID)
    is_monitor = as_numpy(flags.cast(pa.uint8())) if flags.true_count else np.zeros(len(batch), np.uint8)
    keys: tuple[NDArray[Any], ...] = (
        as_numpy(times.view(pa.int64())),
        as_numpy(updates),
        as_numpy(sources.indices),
        is_monitor,
    )
    edges = workspace("edges", np.int64, len(batch) + 1)
    edges = edges[: _find_edges(edges, *keys)].copy()
    starts = edges[:-1]
    return StoredEvents(
        as_numpy(tof_ns),
        as_numpy(ids),
        sources.dictionary.to_pylist(),
        starts,
        edges[1:] - starts,
        *(key[starts] for key in keys),
    )


@kernel
def _find_edges(
    edges: Integers, times: Integers, updates: Integers, sources: NDArray[Any], flags: NDArray[Any]
) -> int:
    """Write where each burst begins and the last ends, and return how many places those are."""
    edges[0] = 0
    count = 1
    for first in range(1, len(times), _BLOCK):
        stop, changes = min(first + _BLOCK, len(times)), 0
        for index in range(
            np.uint64(first), np.uint64(stop)
        ):  # most blocks have no edge, and this is vectorised
            changes |= _change(times, updates, sources, flags, index)
        for index in range(first, stop if changes else first):
            edges[count] = index
            count += _change(times, updates, sources, flags, np.uint64(index)) != 0
    edges[count] = len(times)
    return count + 1


@inlined
def _change(times: Integers, updates: Integers, sources: NDArray[Any], flags: NDArray[Any], at: Any) -> int:
    before = at - np.uint64(1)
    of_pulse = (times[at] ^ times[before]) | (updates[at] ^ updates[before])
    return i64(of_pulse | i64(sources[at] ^ sources[before]) | i64(flags[at] ^ flags[before]))


def _bounds(footer: pq.FileMetaData, number: int, column: str) -> tuple[int, int]:
    statistics = footer.row_group(number).column(footer.schema.names.index(column)).statistics
    if statistics is None or not statistics.has_min_max:
        return 0, 2**63 - 1
    return statistics.min_raw, statistics.max_raw


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return one[0] <= other[1] and other[0] <= one[1]
