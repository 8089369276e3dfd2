"""Writing the frames of several logs of one device as tables: a file per table and day."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import xxhash

from buslake.can.databases.model import Signal
from buslake.can.days import DAY_US, day_folder
from buslake.can.decode.multiplexing import BatchFrames, branches
from buslake.can.decode.routing import Destination, Router
from buslake.can.decode.signals import SignalDecoder, schema_of
from buslake.can.decode.sorting import SortedLog, rebase
from buslake.can.frames import TIME
from buslake.kernels import Bytes, Integers, scratch
from buslake.lake.parquet.page_writer import FileSchema, PageWriter
from buslake.lake.transaction import Transaction

_GROUP_ROWS = 1 << 17
_GROUP_VALUES = 4 << 20
_MAX_NAME = 200


@dataclass
class LogOutput:
    """One log on its way into the tables."""

    owner: str
    stem: str
    """What a file that begins with this log's rows is called."""
    router: Router
    log: SortedLog
    tables: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The tables that it wrote, by DBC."""


def write_tables(transaction: Transaction, device: str, outputs: Sequence[LogOutput]) -> None:
    """Decode and write the frames of some logs, and add to each output its tables and counts."""
    if not outputs:
        return
    heaps = [output.log.heap for output in outputs]
    by_destination: defaultdict[Destination, dict[int, Integers]] = defaultdict(dict)
    base = 0
    for index, output in enumerate(outputs):
        rebase(output.log, base)
        base += output.log.heap.size
        for destination, frames in output.log.destinations.items():
            by_destination[destination][index] = frames
        output.log.destinations = {}
    heap = heaps[0] if len(heaps) == 1 else np.concatenate(heaps)
    owners = [output.owner for output in outputs]
    counts = np.zeros((3, len(outputs)), np.int64)
    for destination, pieces in by_destination.items():
        lengths = np.zeros(len(outputs), np.int64)
        lengths[list(pieces)] = [len(piece) for piece in pieces.values()]
        first = next(iter(pieces))
        frames = pieces[first]
        if len(pieces) > 1:
            frames = np.concatenate(list(pieces.values()), out=scratch(np.int64, int(lengths.sum()), 3))
        nulls = outputs[first].router.null_out_of_range or destination.message.marks_absence_by_range
        for suffix, signals, rows in branches(
            destination.message, BatchFrames(frames, lengths.cumsum()), heap
        ):
            if not signals:
                continue
            table = _table_name(destination.name + suffix + destination.sender)
            decoder, schema = _table_format(tuple(signals), nulls)
            for day, part in _days(rows):
                present = _lengths(part.ends).nonzero()[0].tolist()
                name = f"{day_folder(day)}/{outputs[present[0]].stem}"
                with transaction.create_with(
                    f"{device}/{table}", name, partial(PageWriter, schema=schema)
                ) as file:
                    counts += _write_rows(file, decoder, part, heap, owners)
                for index in present:
                    outputs[index].tables[destination.dbc].add(table)
    for output, (written, too_short, out_of_range) in zip(outputs, counts.T.tolist(), strict=True):
        output.log.counts.update(rows=written, too_short=too_short, out_of_range=out_of_range)


def _table_name(name: str) -> str:
    return (
        name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{xxhash.xxh32_hexdigest(name.encode())}"
    )


def _days(rows: BatchFrames) -> list[tuple[int, BatchFrames]]:
    # Each log's frames are in time order, so its first and last bound them all.
    edges = np.concatenate([[0], rows.ends[rows.ends < len(rows.frames)], rows.ends - 1])
    days = rows.frames[edges, TIME] // DAY_US
    first = int(days.min())
    if first == days.max():
        return [(first, rows)]
    return [(first + label, part) for label, part in rows.split(rows.frames[:, TIME] // DAY_US - first)]


@lru_cache(maxsize=8192)
def _table_format(signals: tuple[Signal, ...], null_out_of_range: bool) -> tuple[SignalDecoder, FileSchema]:
    return SignalDecoder(signals, null_out_of_range), schema_of(signals)


def _write_rows(
    file: PageWriter, decoder: SignalDecoder, rows: BatchFrames, heap: Bytes, owners: list[str]
) -> Integers:
    """Write frames as row groups.

    Returns, per log, the rows written, the frames that were too short and the values out of range.
    """
    counts = np.zeros((3, len(owners)), np.int64)
    total = len(rows.frames)
    groups = -(-total // max(1, min(_GROUP_ROWS, _GROUP_VALUES // len(decoder.signals))))
    step = -(-total // groups)
    for start in range(0, total, step):
        ends = np.minimum(np.maximum(rows.ends - start, 0), step)
        decoded = decoder.decode(rows.frames[start : start + step], ends, heap)
        lengths = _lengths(ends)
        file.write(decoded.chunks, [part for part in zip(owners, lengths.tolist(), strict=True) if part[1]])
        counts += (lengths, decoded.too_short, decoded.out_of_range)
    return counts


def _lengths(ends: Integers) -> Integers:
    lengths = ends.copy()
    lengths[1:] -= ends[:-1]
    return lengths
