"""Decoders of detection events and their pulses: ev42, ev44 and pu00."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from buslake.neutron.rows import Columns
from buslake.neutron.schemas.batch import MessageBatch, checked_times
from buslake.neutron.schemas.flatbuffer import Integers, Tables, Values, Vectors
from buslake.neutron.tables import EVENTS, PULSE_MESSAGES, StoredTable

DecodedRows = Iterator[tuple[StoredTable, int, Columns]]
"""Rows for stored tables, each lot with its length."""

_ISIS_DATA = 1


def ev42(batch: MessageBatch, tables: Tables) -> DecodedRows:
    isis = tables.table(6, tables.scalar(5, "u1") == _ISIS_DATA)
    absent = isis.vtable_sizes == 0
    facts = {
        "period": pa.array(isis.scalar(0, "u4"), mask=absent),
        "running": pa.array(isis.scalar(1, "i1") == 1, mask=absent),
        "proton_charge": pa.array(isis.scalar(2, "f4"), mask=absent),
    }
    times = checked_times(tables, tables.scalar(2, "u8"))
    flight, pixels = tables.vector(3, "u4"), tables.vector(4, "u4")
    yield from _rows(batch, tables, np.arange(len(times)), times, flight.counts, facts, (flight, pixels))


def ev44(batch: MessageBatch, tables: Tables) -> DecodedRows:
    for slot, name in ((0, "source_name"), (2, "reference_time"), (3, "reference_time_index")):
        tables.require(slot, name)
    references, indexes = tables.vector(2, "i8"), tables.vector(3, "i4")
    flight, pixels = tables.vector(4, "i4"), tables.vector(5, "i4")
    tables.refuse(references.counts != indexes.counts, "reference_time and its index differ in length")
    tables.refuse((references.counts == 0) & (flight.counts > 0), "there are events but no reference_time")
    keep = tables.sound
    owners = np.repeat(np.arange(len(keep)), references.counts * keep)
    firsts = indexes.joined(keep).astype(np.int64)
    opens, closes = np.diff(owners, prepend=-1) != 0, np.diff(owners, append=-1) != 0
    sizes = np.where(closes, flight.counts[owners], np.roll(firsts, -1)) - firsts
    tables.payloads.fail(
        tables.rows[owners[(sizes < 0) | (opens & (firsts != 0))]],
        "reference_time_index must start at 0, never fall, and stay within the events",
    )
    times = checked_times(tables, references.joined(keep), owners)
    yield from _rows(batch, tables, owners, times, sizes, {}, (flight, pixels))


def pu00(batch: MessageBatch, tables: Tables) -> DecodedRows:
    tables.require(0, "source_name")
    fields = {"vetos": (3, "u4"), "period": (4, "u4"), "proton_charge": (5, "f4")}
    facts = {
        name: pa.array(tables.scalar(slot, dtype), mask=~tables.has(slot))
        for name, (slot, dtype) in fields.items()
    }
    times = checked_times(tables, tables.scalar(2, "i8"))
    yield from _rows(batch, tables, np.arange(len(times)), times, np.zeros_like(times), facts, None)


def _rows(
    batch: MessageBatch,
    tables: Tables,
    owners: Integers,
    times: Integers,
    sizes: Integers,
    facts: dict[str, pa.Array],
    events: tuple[Vectors, Vectors] | None,
) -> DecodedRows:
    """`owners`, `times` and `sizes` have an entry per pulse; `facts` and `events` one per table."""
    sources, message_ids = tables.string(0).texts(), tables.scalar(1, "i8")
    if events:
        unequal = (events[1].counts != 0) & (events[1].counts != events[0].counts)
        tables.refuse(unequal, "the pixel ids and the times of flight differ in length")
    keep = tables.sound
    owners, times, sizes = (values[keep[owners]] for values in (owners, times, sizes))
    rows = tables.rows[owners]
    monitors = batch.from_monitor(rows)
    pulses = {"pulse_time": times, "events": sizes, "is_monitor": monitors, "message_id": message_ids[owners]}
    per_table = {name: values.take(owners) for name, values in {**facts, "source": sources}.items()}
    yield PULSE_MESSAGES, len(rows), pulses | per_table | batch.origin(rows)
    if events:
        filled = np.flatnonzero(sizes)
        sizes, has_pixels = sizes[filled], events[1].counts[owners[filled]] > 0
        columns = {
            "source": sources.take(owners[filled]),
            "pulse_time": times[filled],
            "is_monitor": monitors[filled],
            "tof_ns": _lists(events[0].joined(keep), sizes),
            "pixel_id": _lists(events[1].joined(keep), sizes * has_pixels),  # a monitor may leave its ids out
        }
        yield EVENTS, len(filled), columns


def _lists(values: Values, sizes: Integers) -> pa.Array:
    """Consecutive lists of these sizes, with NULL for an empty one."""
    offsets = pa.array(np.append(0, np.cumsum(sizes)), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.array(values).cast(pa.int64()), mask=pa.array(sizes == 0))
