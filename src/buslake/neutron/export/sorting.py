"""Sorts a slab's events by the NeXus group that they go to, and then by frame."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.errors import BadInputError
from buslake.kernels import Integers, kernel, workspace
from buslake.neutron.export.slabs import DETECTOR, Bursts, Ids, Slab

Labels = NDArray[np.uint16]
"""The number of a group, for each id or event."""

UNPLACED = 1
"""The label of the pixels that have no position."""
FIRST_LABEL = 2
MAX_STRAY_IDS = 20_000_000
_UNKNOWN = 0
_TABLE_IDS = 1 << 27


class IdLabels:
    """A map from ids to labels: a table, of which only the pages in use take memory, and a list of the ids past it."""

    def __init__(self) -> None:
        self._table: Labels = np.zeros(_TABLE_IDS + 1, np.uint16)
        self._far_ids: Ids = np.zeros(0, np.uint32)
        self._far_labels: Labels = np.zeros(0, np.uint16)
        self._strays: list[Ids] = []

    def add(self, ids: Ids, label: int) -> None:
        is_far = ids >= _TABLE_IDS
        self._table[ids[~is_far]] = label
        if count := int(is_far.sum()):
            self._far_ids, firsts = np.unique(np.append(ids[is_far], self._far_ids), return_index=True)
            self._far_labels = np.append(np.full(count, label, np.uint16), self._far_labels)[firsts]

    def look_up(self, ids: Ids, labels: Labels) -> None:
        """Fill in the labels that are still 0. An id that was never added is a stray, and counts as UNPLACED."""
        if not _look_up(self._table, ids, labels):
            return
        places = np.flatnonzero(labels == _UNKNOWN)
        distinct, inverse = np.unique(ids[places], return_inverse=True)
        found = np.full(len(distinct), UNPLACED, np.uint16)
        is_listed = np.isin(distinct, self._far_ids)
        found[is_listed] = self._far_labels[np.searchsorted(self._far_ids, distinct[is_listed])]
        labels[places] = found[inverse]
        self._strays.append(distinct[~is_listed])
        self.add(distinct[~is_listed], UNPLACED)
        if sum(map(len, self._strays)) > MAX_STRAY_IDS:
            raise BadInputError(f"the run's events have over {MAX_STRAY_IDS:,} ids that its geometry lacks")

    def strays(self) -> Ids:
        return np.concatenate([np.zeros(0, np.uint32), *self._strays])


class Routes(NamedTuple):
    """Which group each event goes to."""

    ids: IdLabels
    """For the events of detectors. Some of those ids may be monitors'."""
    monitor_ids: Mapping[int, int]
    """For the events of a monitor's source that the geometry does not give to one monitor."""
    sources: Sequence[tuple[int, bool]]
    """For each source, the label of its monitor and whether the geometry gives it that one."""
    labels: int
    """One more than the highest label."""


class SortedSlab(NamedTuple):
    """Its arrays are valid until the next slab is sorted."""

    tof_ns: NDArray[Any]
    ids: Ids
    starts: Integers
    """Where the events begin, by label and frame."""
    ends: Integers
    """Where they end, by label."""


def sort(slab: Slab, routes: Routes) -> SortedSlab:
    sizes = [len(part.ids) for part in slab.parts]
    labels = np.split(workspace("labels", np.uint16, sum(sizes)), np.cumsum(sizes))
    counts = np.zeros((slab.frames, routes.labels), np.int64)
    for part, part_labels in zip(slab.parts, labels, strict=False):
        _label(part, routes, part_labels)
        _count(counts, part_labels, part.sizes, part.frames)
    ends = np.cumsum(counts.T).reshape(counts.T.shape)
    starts = ends - counts.T
    tof_type = np.result_type(np.int32, *{part.tof_ns.dtype for part in slab.parts}).type
    tof_ns, ids = workspace(tof_type.__name__, tof_type, sum(sizes)), workspace("ids", np.uint32, sum(sizes))
    places = starts.T.copy()
    for part, part_labels in zip(slab.parts, labels, strict=False):
        _scatter(tof_ns, ids, places, part_labels, part)
    return SortedSlab(tof_ns, ids, starts, ends[:, -1])


def _label(part: Bursts, routes: Routes, labels: Labels) -> None:
    labels[:] = _UNKNOWN
    for source in np.unique(part.monitors[part.monitors != DETECTOR]):
        places = np.flatnonzero(np.repeat(part.monitors == source, part.sizes))
        labels[places], is_named = routes.sources[source]
        if not is_named:
            ids = part.ids[places]
            for monitor_id, label in routes.monitor_ids.items():
                labels[places[ids == monitor_id]] = label
    routes.ids.look_up(part.ids, labels)


@kernel
def _look_up(table: Labels, ids: Ids, labels: Labels) -> int:
    """Returns how many labels are still unknown."""
    unknown = 0
    for index in range(len(ids)):
        if labels[index] == _UNKNOWN:
            label = labels[index] = table[min(ids[index], np.uint32(_TABLE_IDS))]
            unknown += label == _UNKNOWN
    return unknown


@kernel
def _count(counts: Integers, labels: Labels, sizes: Integers, frames: Integers) -> None:
    for burst in range(len(sizes)):
        row = counts[frames[burst]]
        for index in range(sizes[burst]):
            row[labels[index]] += 1
        labels = labels[sizes[burst] :]


@kernel
def _scatter(tof_out: NDArray[Any], ids_out: Ids, places: Integers, labels: Labels, part: Bursts) -> None:
    tof_ns, ids, sizes, frames, _ = part
    for burst in range(len(sizes)):
        row, size = places[frames[burst]], sizes[burst]
        for index in range(size):
            place = np.uint64(row[labels[index]])
            row[labels[index]] += 1
            tof_out[place] = tof_ns[index]
            ids_out[place] = ids[index]
        tof_ns, ids, labels = tof_ns[size:], ids[size:], labels[size:]
