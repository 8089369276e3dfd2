"""Writing the frames of several logs of one device as tables: a file per table and day."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import xxhash

from buslake.can.bits import Bytes, Integers
from buslake.can.codebook import Codebook, Stream
from buslake.can.daily import TIME_ENCODING
from buslake.can.frames import TIME
from buslake.can.multiplexing import Rows, branches
from buslake.can.records import DAY_US, day_folder
from buslake.can.signals import SignalDecoder
from buslake.can.sorting import SortedLog, rebase
from buslake.lake.parquet import Encoding
from buslake.lake.transaction import Transaction

_GROUP_VALUES = 2 << 20
_MAX_NAME = 200


@dataclass
class Output:
    """One log on its way into the tables."""

    owner: str
    stem: str
    """What a file that begins with this log's rows is called."""
    codebook: Codebook
    log: SortedLog
    tables: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The tables that it wrote, by DBC."""


def write_streams(transaction: Transaction, device: str, outputs: Sequence[Output]) -> None:
    """Decode and write every stream, and add to each output its tables and counts."""
    if not outputs:
        return
    heaps = [output.log.heap for output in outputs]
    by_stream: defaultdict[Stream, dict[int, Integers]] = defaultdict(dict)
    base = 0
    for index, output in enumerate(outputs):
        rebase(output.log, base)
        base += output.log.heap.size
        for stream, frames in output.log.streams.items():
            by_stream[stream][index] = frames
        output.log.streams = {}
    heap = heaps[0] if len(heaps) == 1 else np.concatenate(heaps)
    counts = np.zeros((3, len(outputs)), np.int64)
    for stream, pieces in by_stream.items():
        lengths = np.zeros(len(outputs), np.int64)
        lengths[list(pieces)] = [len(piece) for piece in pieces.values()]
        first = next(iter(pieces))
        frames = pieces[first] if len(pieces) == 1 else np.concatenate(list(pieces.values()))
        nulls = outputs[first].codebook.null_out_of_range or stream.message.marks_absence_by_range
        for suffix, signals, rows in branches(stream.message, Rows(frames, lengths.cumsum()), heap):
            if not signals:
                continue
            table = _table_name(stream.name + suffix + stream.sender)
            decoder = SignalDecoder(signals, nulls)
            for day, part in _days(rows):
                present = np.flatnonzero(np.diff(part.ends, prepend=0)).tolist()
                name = f"{day_folder(day)}/{outputs[present[0]].stem}"
                counts += _write_file(transaction, f"{device}/{table}", name, decoder, part, heap, outputs)
                for index in present:
                    outputs[index].tables[stream.dbc].add(table)
    for output, (written, too_short, out_of_range) in zip(outputs, counts.T.tolist(), strict=True):
        output.log.counts.update(rows=written, too_short=too_short, out_of_range=out_of_range)


def _table_name(name: str) -> str:
    return (
        name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{xxhash.xxh32_hexdigest(name.encode())}"
    )


def _days(rows: Rows) -> Iterator[tuple[int, Rows]]:
    # Each log's frames are in time order, so its first and last bound them all.
    edges = np.concatenate([[0], rows.ends[rows.ends < len(rows.frames)], rows.ends - 1])
    days = rows.frames[edges, TIME] // DAY_US
    return rows.split(days[:1] if days.min() == days.max() else rows.frames[:, TIME] // DAY_US)


def _write_file(
    transaction: Transaction,
    table: str,
    name: str,
    decoder: SignalDecoder,
    rows: Rows,
    heap: Bytes,
    outputs: Sequence[Output],
) -> Integers:
    """Returns, per log, the rows written, the frames that were too short and the values out of range."""
    counts = np.zeros((3, len(outputs)), np.int64)
    total = len(rows.frames)
    groups = -(-total * len(decoder.schema) // _GROUP_VALUES)
    step = -(-total // groups)
    decoded = decoder.decode(rows.frames[:step], heap)
    with transaction.create(table, name, decoder.schema, _encoding(decoder, decoded.table)) as writer:
        for start in range(0, total, step):
            if start:
                decoded = decoder.decode(rows.frames[start : start + step], heap)
            lengths = np.diff(rows.ends.clip(start, start + step), prepend=start)
            present = np.flatnonzero(lengths)
            writer.write(decoded.table, [(outputs[i].owner, int(lengths[i])) for i in present.tolist()])
            firsts = (lengths.cumsum() - lengths)[present]
            counts[0] += lengths
            for row, flags in ((1, decoded.too_short), (2, decoded.out_of_range)):
                if flags.any():
                    counts[row, present] += np.add.reduceat(flags, firsts, dtype=np.int64)
    return counts


def _encoding(decoder: SignalDecoder, sample: pa.RecordBatch) -> Encoding:
    """Writing Parquet is the largest cost, and the quickest compact form differs from signal to signal."""
    dictionary, codecs = [], {}
    for signal, column in zip(decoder.signals, sample.columns[1:], strict=True):
        if signal.bits > 64:
            continue
        values = np.frombuffer(column.buffers()[1], np.int64)
        values = values[:: 1 + len(values) // 256]
        pairs = np.frombuffer(column.buffers()[1], np.int64)[1 :: 1 + len(column) // 256]
        changes = np.count_nonzero(values[: len(pairs)] != pairs) / max(len(pairs), 1)
        if changes > 0.05:
            dictionary.append(signal.column)
        elif changes:
            codecs[signal.column] = "snappy"
    return Encoding(tuple(dictionary), TIME_ENCODING, compression=codecs, time_column="t")
