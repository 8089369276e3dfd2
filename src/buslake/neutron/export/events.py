"""Writes a run's events into its detectors and monitors."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from buslake.errors import BadInputError
from buslake.kernels import Integers
from buslake.lake.lake import Lake
from buslake.neutron.export import hdf, sorting
from buslake.neutron.export.event_files import EventFiles
from buslake.neutron.export.instrument import Instrument, Monitor
from buslake.neutron.export.run import ExportedRun, Frames, senders_of
from buslake.neutron.export.slabs import Ids, slabs
from buslake.neutron.export.sorting import FIRST_LABEL, UNPLACED, IdLabels, Routes
from buslake.storage.local import write_behind

_INDEX_ENTRIES = 1 << 20
"""The most that a slab may have, for all groups together."""
_CHUNK_EVENTS = (1 << 10, 1 << 18)


class EventCounts(NamedTuple):
    events: int
    monitor_events: int
    unplaced_events: int
    unplaced_ids: int


class _Series:
    """The event fields of one group. Every group lists all frames, since Mantid finds periods by their place."""

    def __init__(self, group: h5py.Group, frame_times: h5py.Dataset, expected: int) -> None:
        self._group = group
        self._chunk = int(np.clip(expected // 32, *_CHUNK_EVENTS))
        group["event_time_zero"] = frame_times
        self._index = group.create_dataset("event_index", frame_times.shape, np.uint64, fillvalue=0)
        self._ids = self._growing("event_id", np.uint32)
        self._tof_ns = hdf.with_attributes(self._growing("event_time_offset", np.int32), units="ns")
        self._indexed = 0
        self.count = 0

    def append(self, first_frame: int, starts: Integers, tof_ns: NDArray[Any], ids: Ids) -> None:
        if first_frame >= self._indexed:  # or else this is more of one very large frame
            self._indexed = first_frame + len(starts)
            self._index[first_frame : self._indexed] = (starts - starts[0] + self.count).view(np.uint64)
        if not len(ids):
            return
        if tof_ns.itemsize > self._tof_ns.dtype.itemsize:
            self._widen()
        for dataset, values in ((self._tof_ns, tof_ns), (self._ids, ids)):
            dataset.resize((self.count + len(values),))
            dataset[self.count :] = values
        self.count += len(ids)

    def _growing(self, name: str, dtype: type) -> h5py.Dataset:
        return self._group.create_dataset(
            name, (0,), dtype, maxshape=(None,), chunks=(self._chunk,), fill_time="never"
        )

    def _widen(self) -> None:
        """Unsigned values would do, but scippnexus reads those as signed."""
        narrow = self._tof_ns
        del self._group["event_time_offset"]
        self._tof_ns = hdf.with_attributes(self._growing("event_time_offset", np.int64), units="ns")
        self._tof_ns.resize(narrow.shape)
        for start in range(0, self.count, self._chunk):
            self._tof_ns[start : start + self._chunk] = narrow[start : start + self._chunk]


class EventWriter:
    """Gives each group a label. Banks are made at once, and other groups when their first event comes."""

    def __init__(self, run: ExportedRun, frames: Frames, entry: h5py.Group, instrument: Instrument) -> None:
        self._frames = frames
        self._entry = entry
        self._instrument = instrument
        self._senders = senders_of(run)
        self._frame_times = hdf.field(
            entry, None, frames.times_ns.view(np.uint64), units="ns", offset=hdf.EPOCH
        )
        self._ids = IdLabels()
        banks, self._unplaced_ids = instrument.write_banks(self._ids, FIRST_LABEL)
        self._ids.add(self._unplaced_ids, UNPLACED)
        self._expected = int(frames.events.sum()) // max(len(banks), 1)
        self._series = {FIRST_LABEL + number: self._in_bank(bank) for number, bank in enumerate(banks)}
        self._first_monitor = FIRST_LABEL + len(banks)
        self._makers: dict[int, Callable[[], _Series]] = {UNPLACED: self._in_unplaced_bank}
        if len(self._unplaced_ids):
            self._series[UNPLACED] = self._in_unplaced_bank()
        self._routes = self._route_monitors()

    def write(self, lake: Lake, path: Path) -> EventCounts:
        times = self._frames.times_ns
        if len(times):
            files = EventFiles(lake, self._senders.update_ids, int(times[0]), int(times[-1]))
            most_frames = _INDEX_ENTRIES // self._routes.labels
            with closing(slabs(files, self._frames, self._senders, most_frames, path.parent)) as in_order:
                for slab in in_order:
                    self._append(slab.first_frame, sorting.sort(slab, self._routes))
                    write_behind(path)
        return self._finish()

    def _append(self, first_frame: int, slab: sorting.SortedSlab) -> None:
        for label in np.flatnonzero(slab.ends > slab.starts[:, 0]).tolist():
            if label not in self._series:
                self._series[label] = self._makers[label]()
        for label, series in self._series.items():
            events = slice(slab.starts[label, 0], slab.ends[label])
            series.append(first_frame, slab.starts[label], slab.tof_ns[events], slab.ids[events])

    def _finish(self) -> EventCounts:
        unplaced_ids = np.append(self._unplaced_ids, self._ids.strays())
        if UNPLACED in self._series:
            self._instrument.fill_unplaced_bank(self._unplaced_bank, unplaced_ids)
        counts = {label: series.count for label, series in self._series.items()}
        of_monitors = sum(count for label, count in counts.items() if label >= self._first_monitor)
        return EventCounts(
            sum(counts.values()) - of_monitors, of_monitors, counts.get(UNPLACED, 0), len(unplaced_ids)
        )

    def _route_monitors(self) -> Routes:
        """A monitor's events go by their source if the geometry names it, else by id, else to a monitor of its name."""
        monitors = list(self._instrument.monitors)
        known = dict(enumerate(monitors, self._first_monitor))
        by_source = {monitor.source: label for label, monitor in known.items()}
        by_id = {m.event_id % 2**32: label for label, m in known.items() if m.event_id is not None}
        sources = []
        for source in self._senders.is_monitor:
            sources.append((by_source.get(source, self._first_monitor + len(monitors)), source in by_source))
            if source not in by_source:
                monitors.append(Monitor(source, source=source))
        if (labels := self._first_monitor + len(monitors)) > sorting.MAX_LABELS:
            raise BadInputError(f"the run has over {sorting.MAX_LABELS:,} sources and monitors")
        for label, monitor in enumerate(monitors, self._first_monitor):
            self._makers[label] = partial(self._in_monitor, monitor)
        for event_id, label in by_id.items():
            self._ids.add(np.array([event_id], np.uint32), label)
        return Routes(self._ids, by_id, sources, labels)

    def _in_bank(self, bank: h5py.Group) -> _Series:
        """Mantid looks for events only directly under the entry."""
        events = hdf.group(bank, "events", "NXevent_data")
        self._entry[hdf.free_name(f"{Path(bank.name).name}_events", self._entry)] = events
        return _Series(events, self._frame_times, self._expected)

    def _in_unplaced_bank(self) -> _Series:
        self._unplaced_bank = self._instrument.new_unplaced_bank()
        return self._in_bank(self._unplaced_bank)

    def _in_monitor(self, monitor: Monitor) -> _Series:
        return _Series(self._instrument.group_with_data(monitor), self._frame_times, self._expected)
