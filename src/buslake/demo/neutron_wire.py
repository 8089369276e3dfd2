"""Writes the neutron schemas' FlatBuffers, for generated runs."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Field: TypeAlias = "np.generic | NDArray[Any] | str | Table | list[Table] | list[str]"
Table: TypeAlias = "Mapping[int, Field]"
"""Fields by slot. A numpy scalar is stored in place, and anything else behind an offset."""


def encode(schema_id: str, root: Table) -> bytes:
    buffer = bytearray(4) + schema_id.encode()
    _point(buffer, 0, root)
    return bytes(buffer)


def ev44(
    source: str, message_id: int, pulses: ArrayLike, firsts: ArrayLike, tof_ns: ArrayLike, pixels: ArrayLike
) -> bytes:
    indexes, flight, ids = (np.asarray(values, "<i4") for values in (firsts, tof_ns, pixels))
    times = np.asarray(pulses, "<i8")
    return encode("ev44", {0: source, 1: np.int64(message_id), 2: times, 3: indexes, 4: flight, 5: ids})


def pu00(source: str, message_id: int, pulse_ns: int, period: int, proton_charge: float) -> bytes:
    facts = {4: np.uint32(period), 5: np.float32(proton_charge)}
    return encode("pu00", {0: source, 1: np.int64(message_id), 2: np.int64(pulse_ns), **facts})


def f144(source: str, time_ns: int, value: float) -> bytes:
    return encode("f144", {0: source, 1: np.int64(time_ns), 2: np.uint8(10), 3: {0: np.float64(value)}})


def tdct(name: str, times_ns: ArrayLike) -> bytes:
    return encode("tdct", {0: name, 1: np.asarray(times_ns, "<u8")})


def pl72(
    run_name: str,
    start_ms: int,
    *,
    stop_ms: int = 0,
    job_id: str = "",
    instrument: str = "",
    structure: str = "",
    n_periods: int = 1,
    spectrum_map: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> bytes:
    """Encode a run start. `spectrum_map` is the spectra and then their detectors."""
    spectra, detectors = (np.asarray(values, "<i4") for values in spectrum_map)
    mapping: Table = {0: spectra, 1: detectors, 2: np.int32(len(spectra))}
    times = {0: np.uint64(start_ms), 1: np.uint64(stop_ms)}
    texts = {2: run_name, 3: instrument, 4: structure, 5: job_id, 7: "", 8: "", 6: "", 11: "", 12: ""}
    return encode("pl72", {**times, **texts, 9: np.uint32(n_periods), 10: mapping})


def run_stop(run_name: str, stop_ms: int, job_id: str = "") -> bytes:
    return encode("6s4t", {0: np.uint64(stop_ms), 1: run_name, 2: job_id})


def _point(buffer: bytearray, at: int, field: Field) -> None:
    """Append a field, and store its offset at `at`."""
    if isinstance(field, Mapping):
        start = _table(buffer, field)
    else:
        buffer += bytes((4 - len(buffer)) % 8)  # so that the elements, after their count, are aligned
        start = len(buffer)
        if isinstance(field, list):
            buffer += struct.pack("<I", len(field)) + bytes(4 * len(field))
            for index in range(len(field)):
                _point(buffer, start + 4 + 4 * index, field[index])
        elif isinstance(field, str):
            buffer += struct.pack("<I", len(text := field.encode())) + text + b"\0"
        else:
            buffer += struct.pack("<I", field.size) + field.tobytes()
    struct.pack_into("<I", buffer, at, start - at)


def _table(buffer: bytearray, fields: Table) -> int:
    """Append a table with its vtable, and return where it starts. Every field takes eight bytes, to align it."""
    places = {slot: 8 + 8 * index for index, slot in enumerate(fields)}
    slots = [places.get(slot, 0) for slot in range(max(fields, default=-1) + 1)]
    buffer += bytes(len(buffer) % 2)
    vtable = len(buffer)
    buffer += struct.pack(f"<{2 + len(slots)}H", 4 + 2 * len(slots), 8 + 8 * len(fields), *slots)
    buffer += bytes(-len(buffer) % 8)
    start = len(buffer)
    buffer += struct.pack("<i4x", start - vtable)
    for field in fields.values():
        buffer += (field.tobytes() if isinstance(field, np.generic) else b"").ljust(8, b"\0")
    for slot, field in fields.items():
        if not isinstance(field, np.generic):
            _point(buffer, start + places[slot], field)
    return start
