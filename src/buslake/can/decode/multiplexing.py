"""Splitting a message's frames by their multiplexors: each branch has a table of its own."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.can.databases.model import Message, Signal
from buslake.can.decode.signal_kernels import label_by_range, spec_of
from buslake.kernels import Bytes, Integers, kernel, scratch, workspace


class BatchFrames(NamedTuple):
    """The frames of several logs, end to end."""

    frames: Integers
    ends: Integers
    """Where each log's frames end."""

    def split(self, labels: Integers, kinds: int) -> Iterator[tuple[int, "BatchFrames"]]:
        """Split the frames by their labels, which count from 0 to below `kinds`, keeping their order."""
        sizes = np.zeros(kinds, np.int64)
        _count(labels, sizes)
        present = np.flatnonzero(sizes)
        if len(present) == 1:
            yield int(present[0]), self
            return
        starts = sizes.cumsum() - sizes
        frames = scratch(np.int64, len(labels), 3)
        ends = np.empty((len(present), len(self.ends)), np.int64)
        _partition(self.frames, self.ends, labels, present, starts.copy(), frames, ends)
        for label, start, own in zip(present.tolist(), starts[present].tolist(), ends, strict=True):
            yield label, BatchFrames(frames[start : own[-1]], own - start)


@kernel
def _count(labels: Integers, sizes: Integers) -> None:
    for row in range(labels.size):
        sizes[np.uint64(labels[row])] += 1


@kernel
def _partition(
    frames: Integers,
    ends: Integers,
    labels: Integers,
    present: Integers,
    cursors: Integers,
    out: Integers,
    out_ends: Integers,
) -> None:
    start = 0
    for log in range(ends.size):
        for row in range(np.uint64(start), np.uint64(ends[log])):
            label = np.uint64(labels[row])
            at = np.uint64(cursors[label])
            out[at, 0], out[at, 1], out[at, 2] = frames[row, 0], frames[row, 1], frames[row, 2]
            cursors[label] += 1
        for index in range(present.size):
            out_ends[index, log] = cursors[present[index]]
        start = ends[log]


class _Choice(NamedTuple):
    """What the values of one multiplexor select."""

    spec: Integers
    starts: NDArray[np.uint64]
    """The values at which the selection changes."""
    branch_at: Integers
    """For the values from each start on, an index into `branches`. Branch 0 selects nothing."""
    branches: list[tuple[str, list[Signal]]]


_choices: weakref.WeakKeyDictionary[Message, dict[Signal, _Choice]] = weakref.WeakKeyDictionary()


def branches(
    message: Message, rows: BatchFrames, heap: Bytes
) -> Iterator[tuple[str, list[Signal], BatchFrames]]:
    """Each branch that has frames: the suffix of its table, its columns in DBC order, and the frames."""
    if message not in _choices:
        selected: defaultdict[Signal, list[Signal]] = defaultdict(list)
        for signal in message.signals:
            if signal.selector:
                selected[signal.selector].append(signal)
        _choices[message] = {selector: _choice(selector, signals) for selector, signals in selected.items()}
    choices = _choices[message]
    order = {signal: index for index, signal in enumerate(message.signals)}
    common = [signal for signal in message.signals if not signal.selector]
    pending = [("", common, [signal for signal in common if signal in choices], rows)]
    while pending:
        suffix, present, selectors, rows = pending.pop()
        if not selectors:
            yield suffix, sorted((s for s in present if not s.ignored), key=order.__getitem__), rows
            continue
        choice = choices[selectors[0]]
        labels = workspace("labels", np.int64, len(rows.frames))
        label_by_range(rows.frames, heap, choice.spec, choice.starts, choice.branch_at, labels)
        for label, part in rows.split(labels, len(choice.branches)):
            name, chosen = choice.branches[label]
            nested = [signal for signal in chosen if signal in choices]
            pending.append((suffix + name, present + chosen, nested + selectors[1:], part))


def _choice(selector: Signal, signals: list[Signal]) -> _Choice:
    """Work out which signals each value of a multiplexor selects.

    A branch is named after the start of its range, and where ranges overlap the inner one has its own name.
    """
    opening: defaultdict[int, list[tuple[Signal, int, int]]] = defaultdict(list)
    for signal in signals:
        for low, high in signal.ranges:
            opening[low].append((signal, low, high))
    edges = {0, *opening, *(high + 1 for signal in signals for _, high in signal.ranges)}
    starts = sorted(edge for edge in edges if edge < (1 << 64))
    found: list[tuple[str, list[Signal]]] = [("", [])]
    known: dict[tuple[int, frozenset[Signal]], int] = {(0, frozenset()): 0}
    labels: list[int] = []
    active: list[tuple[Signal, int, int]] = []
    for start in starts:
        active = [entry for entry in active + opening[start] if entry[2] >= start]
        chosen = list(dict.fromkeys(signal for signal, _, _ in active))
        labels.append(
            known.setdefault((max((low for _, low, _ in active), default=0), frozenset(chosen)), len(found))
        )
        if labels[-1] == len(found):
            found.append((f"_{selector.branch_name}_M{start:02X}", chosen))
    return _Choice(
        np.array(spec_of(selector), np.int64), np.array(starts, np.uint64), np.array(labels, np.int64), found
    )
