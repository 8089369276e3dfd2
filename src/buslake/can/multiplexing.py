"""Splitting a message's frames by their multiplexors: each branch has a table of its own."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.can.database import Message, Signal
from buslake.can.signals import raw_values
from buslake.lake.bits import Bytes, Integers
from buslake.lake.records import safe_name


class Rows(NamedTuple):
    """The frames of several logs, end to end."""

    frames: Integers
    ends: Integers
    """Where each log's frames end."""

    def split(self, labels: NDArray[np.integer]) -> Iterator[tuple[int, "Rows"]]:
        """The frames of each label, in their present order."""
        if labels.min() == labels.max():
            yield int(labels[0]), self
            return
        order = np.argsort(labels, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield (
                int(labels[indices[0]]),
                Rows(self.frames.take(indices, axis=0), np.searchsorted(indices, self.ends)),
            )


class _Choice(NamedTuple):
    """What the values of one multiplexor select."""

    starts: NDArray[np.uint64]
    """The values at which the selection changes."""
    branch_at: NDArray[np.integer]
    """For the values from each start on, an index into `branches`. Branch 0 selects nothing."""
    branches: list[tuple[str, list[Signal]]]


_choices: weakref.WeakKeyDictionary[Message, dict[Signal, _Choice]] = weakref.WeakKeyDictionary()


def branches(message: Message, rows: Rows, heap: Bytes) -> Iterator[tuple[str, list[Signal], Rows]]:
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
        raw, inside = raw_values(selectors[0], rows.frames, heap)
        for label, part in rows.split(
            choice.branch_at[np.searchsorted(choice.starts, raw, "right") - 1] * inside
        ):
            name, chosen = choice.branches[label]
            nested = [signal for signal in chosen if signal in choices]
            pending.append((suffix + name, present + chosen, nested + selectors[1:], part))


def _choice(selector: Signal, signals: list[Signal]) -> _Choice:
    """A branch is named after the start of its range. Where ranges overlap, the inner one has its own name."""
    opening: defaultdict[int, list[tuple[Signal, int, int]]] = defaultdict(list)
    for signal in signals:
        for low, high in signal.ranges:
            opening[low].append((signal, low, high))
    edges = {0, *opening, *(high + 1 for signal in signals for _, high in signal.ranges)}
    starts = sorted(edge for edge in edges if edge < 1 << 64)
    name = safe_name(selector.column.replace("_", ""), 40)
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
            found.append((f"_{name}_M{start:02X}", chosen))
    return _Choice(np.array(starts, np.uint64), np.array(labels, np.min_scalar_type(len(found))), found)
