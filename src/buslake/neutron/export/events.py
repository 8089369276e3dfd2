"""Writes a run's events into its detectors and monitors."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from buslake.errors import BadInputError
from buslake.kernels import Integers
from buslake.lake.lake import Lake
from buslake.neutron.export import detectors, hdf, sorting
from buslake.neutron.export.event_files import EventFiles
from buslake.neutron.export.monitors import Monitor, Monitors
from buslake.neutron.export.run import ExportedRun, Frames, Senders, senders_of
from buslake.neutron.export.slabs import Ids, slabs
from buslake.neutron.export.sorting import FIRST_LABEL, UNPLACED, IdLabels, Routes
from buslake.storage.local import write_behind

MAX_MONITORS = 60_000
"""Labels have 16 bits."""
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
        self._indexed = self.count = 0
        group["event_time_zero"] = frame_times
        self._index = group.create_dataset("event_index", frame_times.shape, np.uint64, fillvalue=0)
        self._ids = self._growing("event_id", np.uint32)
        self._tof_ns = self._growing("event_time_offset", np.int32, units="ns")

    def append(self, first_frame: int, starts: Integers, tof_ns: NDArray[Any], ids: Ids) -> None:
        if first_frame >= self._indexed:  # or else this is more of one very large frame
            self._indexed = first_frame + len(starts)
            self._index[first_frame : self._indexed] = (starts - starts[0] + self.count).view(np.uint64)
        if not len(ids):
            return
        # scippnexus cuts unsigned values off at 2**31, so the rare group that has such values gets other types.
        if tof_ns.itemsize > self._tof_ns.dtype.itemsize:
            self._tof_ns = self._growing("event_time_offset", np.int64, units="ns")
        if self._ids.dtype == np.uint32 and ids.max() >= 2**31:
            self._ids = self._growing("event_id", np.int32)
        for dataset, values in ((self._tof_ns, tof_ns), (self._ids, ids.view(self._ids.dtype))):
            dataset.resize((self.count + len(values),))
            dataset[self.count :] = values
        self.count += len(ids)

    def _growing(self, name: str, dtype: type, units: str | None = None) -> h5py.Dataset:
        """A field that takes over the values of any that had its name."""
        earlier = self._group.pop(name, None)
        made = self._group.create_dataset(
            name, (self.count,), dtype, maxshape=(None,), chunks=(self._chunk,), fill_time="never"
        )
        for start in range(0, self.count, self._chunk):
            made[start : start + self._chunk] = earlier[start : start + self._chunk]
        return hdf.with_attributes(made, units=units)


class EventWriter:
    """Gives each group a label. Banks are made at once, and other groups when their first event comes."""

    def __init__(self, run: ExportedRun, frames: Frames, entry: h5py.Group, monitors: Monitors) -> None:
        self._frames = frames
        self._entry = entry
        self._monitors = monitors
        self._senders = senders_of(run)
        self._frame_times = hdf.field(
            entry, None, frames.times_ns.view(np.uint64), units="ns", offset=hdf.EPOCH
        )
        ids = IdLabels()
        self._monitor_of, by_id, sources = _route_monitors(monitors, self._senders)
        for event_id, label in by_id.items():  # a detector that has the same id takes it over
            ids.add(np.array([event_id], np.uint32), label)
        first_bank = FIRST_LABEL + len(self._monitor_of)
        banks, self._unplaced_ids = detectors.write_banks(run, entry["instrument"], ids, first_bank)
        self._routes = Routes(ids, by_id, sources, first_bank + len(banks))
        self._expected = int(frames.events.sum()) // max(len(banks), 1)
        self._series = {label: self._in_bank(bank) for label, bank in enumerate(banks, first_bank)}
        if len(self._unplaced_ids):
            self._begin(UNPLACED)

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
                self._begin(label)
        for label, series in self._series.items():
            events = slice(slab.starts[label, 0], slab.ends[label])
            series.append(first_frame, slab.starts[label], slab.tof_ns[events], slab.ids[events])

    def _finish(self) -> EventCounts:
        unplaced_ids = np.append(self._unplaced_ids, self._routes.ids.strays())
        if UNPLACED in self._series:
            detectors.list_unplaced(self._unplaced_bank, unplaced_ids)
        counts = {label: series.count for label, series in self._series.items()}
        of_monitors = sum(counts.get(label, 0) for label in self._monitor_of)
        return EventCounts(
            sum(counts.values()) - of_monitors, of_monitors, counts.get(UNPLACED, 0), len(unplaced_ids)
        )

    def _begin(self, label: int) -> None:
        if label == UNPLACED:
            self._unplaced_bank = detectors.new_bank(self._entry["instrument"], "unplaced")
            self._series[label] = self._in_bank(self._unplaced_bank)
        else:
            group = self._monitors.group_for_data(self._monitor_of[label])
            self._series[label] = _Series(group, self._frame_times, self._expected)

    def _in_bank(self, bank: h5py.Group) -> _Series:
        """Mantid looks for events only directly under the entry."""
        events = hdf.group(bank, "events", "NXevent_data")
        self._entry[hdf.free_name(f"{Path(bank.name).name}_events", self._entry)] = events
        return _Series(events, self._frame_times, self._expected)


def _route_monitors(
    monitors: Monitors, senders: Senders
) -> tuple[dict[int, Monitor], dict[int, int], list[tuple[int, bool]]]:
    """The monitor of each label, and the labels by id and by source.

    A monitor's events go by their source if that is one monitor's, else by their id, else to a monitor of that name.
    """
    named = monitors.by_source
    unnamed = [Monitor(source, source) for source in senders.is_monitor if source not in named]
    monitor_of = dict(enumerate([*monitors.of_geometry, *unnamed], FIRST_LABEL))
    if len(monitor_of) > MAX_MONITORS:
        raise BadInputError(f"the run has over {MAX_MONITORS:,} sources of events and monitors")
    labels = {monitor: label for label, monitor in monitor_of.items()}
    by_id = {event_id % 2**32: labels[monitor] for event_id, monitor in monitors.by_id.items()}
    by_source = {monitor.source: label for label, monitor in monitor_of.items()}
    return monitor_of, by_id, [(by_source[source], source in named) for source in senders.is_monitor]
