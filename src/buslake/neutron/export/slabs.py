"""Brings a run's events into the order of their pulses, in bounded memory.

A capture stores each partition's events as they arrive, so a pulse may lie anywhere. The frames are cut into
*slabs* of a few million events. Row groups are read once, in the order of their first pulses, and a slab is handed
on when no later one can add to it. Events that have to wait for long do so in a temporary file.
"""

import pickle
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.kernels import Integers, kernel, scratch
from buslake.neutron.export.event_files import EventFiles, RowGroup, StoredEvents
from buslake.neutron.export.run import Frames, Senders

SLAB_EVENTS = 1 << 21
WAITING_BYTES = 192 << 20
DETECTOR = -1
_READ_AHEAD = 3

Ids = NDArray[np.uint32]
"""Mantid reads no other type. A negative id is taken modulo 2**32."""


class Bursts(NamedTuple):
    """Events of one slab, burst after burst."""

    tof_ns: NDArray[Any]
    ids: Ids
    sizes: Integers
    """This and the remaining fields have an entry per burst."""
    frames: Integers
    """Counted from the slab's first."""
    monitors: Integers
    """The number of the source in `Senders.is_monitor`, or DETECTOR."""


class Slab(NamedTuple):
    first_frame: int
    frames: int
    parts: list[Bursts]


def slabs(
    files: EventFiles, frames: Frames, senders: Senders, most_frames: int, folder: Path
) -> Generator[Slab, None, None]:
    """Every frame with its events, in order. A frame that is too large for one slab comes again and again."""
    edges = _edges(frames.events, most_frames)
    groups = files.row_groups()
    firsts = np.searchsorted(frames.times_ns, [group.first_ns for group in groups])
    untouched = np.searchsorted(edges, firsts, "right") - 1

    def read(group: RowGroup) -> list[tuple[int, Bursts]]:
        return [part for events in files.read(group) for part in _by_slab(events, frames, senders, edges)]

    threads = 1 if files.is_local else _READ_AHEAD  # one decodes as fast as the caller sorts and writes
    with tempfile.TemporaryFile(dir=folder) as spill, ThreadPoolExecutor(threads) as readers:
        waiting = _Waiting(spill)
        submitted = _ahead(readers.submit(read, group) for group in groups)
        taken = 0
        for number in range(len(edges) - 1):
            while taken < len(groups) and untouched[taken] <= number:
                for slab, bursts in next(submitted).result():
                    waiting.add(slab, bursts)
                taken += 1
            first, count = int(edges[number]), int(edges[number + 1] - edges[number])
            parts = waiting.take(number)
            if frames.events[first] > SLAB_EVENTS:
                yield from (Slab(first, count, [part]) for part in parts)
            yield Slab(first, count, list(parts))


class _Waiting:
    """The events of the slabs to come."""

    def __init__(self, spill: IO[bytes]) -> None:
        self._spill = spill
        self._held: defaultdict[int, list[Bursts | Callable[[], Bursts]]] = defaultdict(list)
        self._bytes = 0

    def add(self, slab: int, bursts: Bursts) -> None:
        if self._bytes < WAITING_BYTES:
            self._bytes += _size(bursts)
            self._held[slab].append(bursts)
        else:
            self._held[slab].append(partial(self._load, self._spill.seek(0, 2)))
            pickle.dump(bursts, self._spill, protocol=5)

    def take(self, slab: int) -> Iterator[Bursts]:
        for part in self._held.pop(slab, []):
            if isinstance(part, Bursts):
                self._bytes -= _size(part)
                yield part
            else:
                yield part()

    def _load(self, offset: int) -> Bursts:
        self._spill.seek(offset)
        return Bursts(*pickle.load(self._spill))


def _size(bursts: Bursts) -> int:
    return sum(array.nbytes for array in bursts)


def _ahead(futures: Iterable[Future[Any]]) -> Iterator[Future[Any]]:
    """Draw from a lazy iterable a few items before they are needed."""
    started: deque[Future[Any]] = deque()
    for future in futures:
        started.append(future)
        if len(started) > _READ_AHEAD:
            yield started.popleft()
    while started:
        yield started.popleft()


def _edges(events: Integers, most_frames: int) -> Integers:
    """The first frame of each slab, and then the number of frames."""
    filled = np.flatnonzero(np.diff(np.cumsum(events) // SLAB_EVENTS, prepend=0))
    oversized = np.flatnonzero(events > SLAB_EVENTS)
    return np.unique(
        np.concatenate([np.arange(0, len(events), most_frames), filled, oversized + 1, [len(events)]])
    )


def _by_slab(
    events: StoredEvents, frames: Frames, senders: Senders, edges: Integers
) -> Iterator[tuple[int, Bursts]]:
    """Copy out the events that belong to the frames. The others are vetoed, or of another run or instrument."""
    frame = np.searchsorted(frames.times_ns[:-1], events.pulse_ns)
    update = np.searchsorted(senders.update_ids[:-1], events.update_ids)
    is_wanted = (frames.times_ns[frame] == events.pulse_ns) & (
        senders.update_ids[update] == events.update_ids
    )
    numbers = {source: number for number, source in enumerate(senders.is_monitor)}
    names, codes = events.source_names, events.sources
    is_monitor = events.is_monitor | np.array([senders.is_monitor.get(name, False) for name in names])[codes]
    monitors = np.where(is_monitor, np.array([numbers.get(name, 0) for name in names])[codes], DETECTOR)
    tof_type = np.int32 if events.tof_ns.max() < 2**31 else np.int64  # only ev42 reaches past 2.1 s
    slab = np.searchsorted(edges, frame, "right") - 1
    for number in np.unique(slab[is_wanted]).tolist():
        chosen = np.flatnonzero(is_wanted & (slab == number))
        starts, sizes = events.starts[chosen], events.sizes[chosen]
        tof_ns, ids = scratch(tof_type, int(sizes.sum())), scratch(np.uint32, int(sizes.sum()))
        _gather(tof_ns, events.tof_ns, starts, sizes)
        _gather(ids, events.ids, starts, sizes)
        yield number, Bursts(tof_ns, ids, sizes, frame[chosen] - edges[number], monitors[chosen])


@kernel
def _gather(out: NDArray[Any], values: Integers, starts: Integers, sizes: Integers) -> None:
    at = 0
    for burst in range(len(starts)):
        source, target = values[starts[burst] :], out[at:]
        for index in range(sizes[burst]):
            target[index] = source[index]
        at += sizes[burst]
