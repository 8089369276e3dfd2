"""Decoders of detection events and their pulses: ev42, ev44 and pu00."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from buslake.kernels import kernel
from buslake.neutron.schemas.batch import DecodedRows, MessageBatch, checked_times
from buslake.neutron.schemas.flatbuffer import FlatTables, FlatVectors, Integers, Mask
from buslake.neutron.tables import EVENTS, PULSE_MESSAGES

_ISIS_DATA = 1
_Ids = NDArray[np.int32]


def ev42(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode ev42: one pulse per message, with its period and charge if it comes from ISIS."""
    isis = tables.table(6, tables.scalar(5, "u1") == _ISIS_DATA)
    absent = isis.vtable_sizes == 0
    pulse_fields = {
        "period": pa.array(isis.scalar(0, "u4"), mask=absent),
        "running": pa.array(isis.scalar(1, "i1") == 1, mask=absent),
        "proton_charge": pa.array(isis.scalar(2, "f4"), mask=absent),
    }
    times = checked_times(tables, tables.scalar(2, "u8"))
    flight = tables.vector(3, "u4")
    pixels = tables.vector(4, "u4")
    yield from _rows(
        batch, tables, np.arange(len(times)), times, flight.counts, pulse_fields, (flight, pixels)
    )


def ev44(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode ev44: any number of pulses per message, each with the index of its first event."""
    for slot, name in ((0, "source_name"), (2, "reference_time"), (3, "reference_time_index")):
        tables.require(slot, name)
    references = tables.vector(2, "i8")
    indexes = tables.vector(3, "i4")
    flight = tables.vector(4, "i4")
    pixels = tables.vector(5, "i4")
    tables.reject(references.counts != indexes.counts, "reference_time and its index differ in length")
    tables.reject((references.counts == 0) & (flight.counts > 0), "there are events but no reference_time")
    keep = tables.intact
    table_of = np.repeat(np.arange(len(keep)), np.where(keep, references.counts, 0))
    firsts = indexes.joined(keep).astype(np.int64)
    first_in_message = np.diff(table_of, prepend=-1) != 0
    last_in_message = np.diff(table_of, append=-1) != 0
    sizes = np.where(last_in_message, flight.counts[table_of], np.roll(firsts, -1)) - firsts
    tables.payloads.reject(
        tables.rows[table_of[(sizes < 0) | (first_in_message & (firsts != 0))]],
        "reference_time_index must start at 0, never fall, and stay within the events",
    )
    times = checked_times(tables, references.joined(keep), table_of)
    yield from _rows(batch, tables, table_of, times, sizes, {}, (flight, pixels))


def pu00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode pu00: one pulse's vetoes, period and charge, with no events."""
    tables.require(0, "source_name")
    fields = {"vetos": (3, "u4"), "period": (4, "u4"), "proton_charge": (5, "f4")}
    pulse_fields = {
        name: pa.array(tables.scalar(slot, dtype), mask=~tables.has(slot))
        for name, (slot, dtype) in fields.items()
    }
    times = checked_times(tables, tables.scalar(2, "i8"))
    yield from _rows(batch, tables, np.arange(len(times)), times, np.zeros_like(times), pulse_fields, None)


def _rows(
    batch: MessageBatch,
    tables: FlatTables,
    table_of: Integers,
    times: Integers,
    sizes: Integers,
    pulse_fields: dict[str, pa.Array],
    events: tuple[FlatVectors, FlatVectors] | None,
) -> DecodedRows:
    """Yield the pulses of the intact messages, and their events.

    `table_of`, `times` and `sizes` have an entry per pulse. `pulse_fields` has one per table, as has
    `events`, which is the times of flight and the pixel ids.
    """
    sources = tables.string(0).texts()
    message_ids = tables.scalar(1, "i8")
    if events:
        flight, pixels = events
        unequal = (pixels.counts != 0) & (pixels.counts != flight.counts)
        tables.reject(unequal, "the pixel ids and the times of flight differ in length")
    keep = tables.intact
    table_of, times, sizes = (values[keep[table_of]] for values in (table_of, times, sizes))
    rows = tables.rows[table_of]
    monitors = batch.from_monitor(rows)
    if events:  # only a monitor leaves its ids out
        monitors |= ((flight.counts > 0) & (pixels.counts == 0))[table_of]
    pulses: dict[str, object] = {
        "pulse_time": times,
        "events": sizes,
        "is_monitor": monitors,
        "message_id": message_ids[table_of],
    }
    per_table = {name: values.take(table_of) for name, values in {**pulse_fields, "source": sources}.items()}
    if events:
        filled = np.flatnonzero(sizes)
        with_ids = np.where(pixels.counts[table_of] > 0, sizes, 0)
        ids = _lists(pixels, keep, table_of, with_ids)
        pulses |= _id_bounds(ids, is_unsigned=pixels.dtype.kind == "u")
        columns = {
            "source": sources.take(table_of[filled]),
            "pulse_time": times[filled],
            "is_monitor": monitors[filled],
            "tof_ns": _lists(flight, keep, table_of[filled], sizes[filled]),
            "pixel_id": ids.take(filled),
            "is_unsigned": np.full(len(filled), flight.dtype.kind == "u"),
        }
        yield EVENTS, len(filled), columns
    yield PULSE_MESSAGES, len(rows), pulses | per_table | batch.origin(rows)


def _id_bounds(ids: pa.ListViewArray, is_unsigned: bool) -> dict[str, pa.Array]:
    """Each pulse's lowest and highest id, which spare SQL a search for monitors among its events."""
    sizes = ids.sizes.to_numpy()
    lows, highs = np.empty((2, len(ids)), np.int32)
    # With the top bit flipped, unsigned numbers are in order as signed ones.
    flip = -(2**31) if is_unsigned else 0
    _find_bounds(ids.values.to_numpy(), ids.offsets.to_numpy(), sizes, flip, lows, highs)
    return {
        name: pa.array(bounds.astype(np.int64) - flip, mask=sizes == 0)
        for name, bounds in (("lowest_id", lows), ("highest_id", highs))
    }


@kernel
def _find_bounds(values: _Ids, starts: _Ids, sizes: _Ids, flip: int, lows: _Ids, highs: _Ids) -> None:
    for index in range(len(starts)):
        low, high = np.int32(2**31 - 1), np.int32(-(2**31))
        ids = values[starts[index] : starts[index] + sizes[index]]
        for at in range(len(ids)):
            value = np.int32(ids[at] ^ flip)
            low, high = min(low, value), max(high, value)
        lows[index], highs[index] = low, high


def _lists(vectors: FlatVectors, keep: Mask, table_of: Integers, sizes: Integers) -> pa.Array:
    """Cut the kept vectors into lists of these sizes, which point into the messages."""
    values, starts = vectors.in_place(keep)
    before = np.cumsum(sizes) - sizes
    within = before - before[np.searchsorted(table_of, table_of)]
    offsets = starts[table_of] + within
    return pa.ListViewArray.from_arrays(
        offsets.astype(np.int32), sizes.astype(np.int32), values.view(np.int32)
    )
