"""A FlatBuffers reader that checks every offset, and reads one field of many messages at once.

Working on whole batches with numpy keeps Python out of the per-message path. A fault never raises: it
rejects its message, whose fields then read as harmless values, and the caller keeps only `intact` ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Values = NDArray[Any]

NUMBER_TYPES = ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
"""In the order in which most of the schemas count them."""

_WIDEST_SCALAR = 8


def doubles(numbers: Values) -> Values:
    with np.errstate(invalid="ignore"):  # widening a signalling NaN
        return numbers.astype(np.float64)


class Payloads:
    """Messages laid end to end, and the first fault found in each."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self.data = b"".join([*values, bytes(_WIDEST_SCALAR)])
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        self.ends = np.cumsum(sizes)
        self.starts = self.ends - sizes
        self.intact = np.ones(len(values), bool)
        self.faults: dict[int, str] = {}

    def reject(self, rows: Integers, reason: str) -> None:
        """Note a fault in some messages. Only the first reason is kept for each."""
        for row in rows.tolist():
            self.faults.setdefault(row, reason)
        self.intact[rows] = False

    def within(self, rows: Integers, at: Integers, size: Integers | int, wanted: Mask) -> Mask:
        """Which of the wanted ranges lie inside their messages. Each other one is a fault."""
        inside = (at >= self.starts[rows]) & (at + size <= self.ends[rows])
        self.reject(rows[wanted & ~inside], "an offset points outside the message, which is cut or damaged")
        return wanted & inside

    def read(self, rows: Integers, at: Integers, dtype: str, wanted: Mask, default: int = 0) -> Values:
        """One little-endian scalar from each message, at any alignment."""
        kind = np.dtype("<" + dtype)
        valid = self.within(rows, at, kind.itemsize, wanted)
        at_each_byte = np.ndarray(len(self.data) - kind.itemsize + 1, kind, self.data, strides=(1,))
        return np.where(valid, at_each_byte[np.where(valid, at, 0)], kind.type(default))

    def roots(self) -> tuple["FlatTables", Values]:
        """Each message's root table, and its four-byte schema id as an integer."""
        rows = np.arange(len(self.starts))
        self.reject(rows[self.ends - self.starts < 8], "too short to be a FlatBuffer")
        whole = self.intact.copy()
        at = self.starts + self.read(rows, self.starts, "u4", whole)
        return FlatTables.at(self, rows, at, whole), self.read(rows, self.starts + 4, "u4", whole)


@dataclass(frozen=True)
class FlatVectors:
    """One vector from each of some messages. An absent one is empty."""

    payloads: Payloads
    rows: Integers
    starts: Integers
    counts: Integers
    present: Mask
    dtype: np.dtype[Any]

    def one(self, index: int) -> Values:
        return np.frombuffer(self.payloads.data, self.dtype, self.counts[index], self.starts[index])

    def blobs(self, keep: Mask) -> pa.Array:
        """The bytes of each kept vector. The rows must be distinct and in order."""
        starts = self.starts[keep]
        edges = np.stack([starts, starts + self.counts[keep] * self.dtype.itemsize], axis=1).ravel()
        # Vectors alternate with the bytes between them, so that one Arrow call copies them all.
        buffers = [None, pa.py_buffer(np.append(edges, edges[-1:] if len(edges) else 0))]
        spans = pa.Array.from_buffers(
            pa.large_binary(), len(edges), [*buffers, pa.py_buffer(self.payloads.data)]
        )
        return spans.take(pa.array(np.arange(0, len(edges), 2)))

    def joined(self, keep: Mask) -> Values:
        """The kept vectors, end to end."""
        total = int(self.counts[keep].sum())
        return np.frombuffer(self.blobs(keep).buffers()[2] if total else b"", self.dtype, total)

    def in_place(self, keep: Mask) -> tuple[Values, Integers]:
        """An array that holds the kept vectors, and where each vector begins in it. Only misaligned ones are copied."""
        data = self.payloads.data
        size = self.dtype.itemsize
        counts = np.where(keep, self.counts, 0)
        if (self.starts[counts > 0] % size).any():
            return self.joined(keep), np.cumsum(counts) - counts
        return np.frombuffer(data, self.dtype, len(data) // size), self.starts // size

    def edges(self, keep: Mask) -> Integers:
        """Where each vector begins among the kept ones laid end to end, and where the last ends."""
        return np.append(0, np.cumsum(np.where(keep, self.counts, 0)))

    def spans(self, keep: Mask) -> list[range]:
        """`edges`, as the places of each vector's elements."""
        return list(starmap(range, pairwise(self.edges(keep).tolist())))

    def places(self, keep: Mask) -> tuple[Integers, Integers]:
        """For each element of the kept vectors, the index of its vector and its place in that."""
        edges = self.edges(keep)
        owners = np.repeat(np.arange(len(keep)), np.diff(edges))
        return owners, np.arange(edges[-1]) - edges[owners]

    def tables(self, keep: Mask) -> "FlatTables":
        """The tables that the kept vectors of offsets point to, end to end."""
        return FlatTables.at(self.payloads, *self._targets(keep))

    def all_strings(self, keep: Mask) -> "FlatVectors":
        """The strings that the kept vectors of offsets point to, end to end."""
        return _vectors(self.payloads, *self._targets(keep), "u1")

    def _targets(self, keep: Mask) -> tuple[Integers, Integers, Mask]:
        owners, places = self.places(keep)
        rows, at, every = self.rows[owners], self.starts[owners] + 4 * places, np.ones(len(owners), bool)
        return rows, at + self.payloads.read(rows, at, "u4", every), every

    def strings(self, index: int) -> "FlatVectors":
        """The strings that one vector of offsets points to."""
        at = self.starts[index] + 4 * np.arange(self.counts[index]) + self.one(index)
        return _vectors(self.payloads, np.full(len(at), self.rows[index]), at, np.ones(len(at), bool), "u1")

    def text(self, index: int) -> str:
        try:
            return str(self.one(index).data, "utf-8")
        except UnicodeDecodeError:
            self.payloads.reject(self.rows[index : index + 1], "a string is not UTF-8")
            return ""

    def texts(self) -> pa.DictionaryArray:
        """Every string, decoded once however often it repeats."""
        coded = self.blobs(np.ones(len(self.rows), bool)).dictionary_encode()
        try:
            words = coded.dictionary.cast(pa.string())
        except pa.ArrowInvalid:
            return pa.array([self.text(index) for index in range(len(self.rows))]).dictionary_encode()
        return pa.DictionaryArray.from_arrays(coded.indices, words)


def _vectors(payloads: Payloads, rows: Integers, at: Integers, present: Mask, dtype: str) -> FlatVectors:
    kind = np.dtype("<" + dtype)
    counts = payloads.read(rows, at, "u4", present).astype(np.int64)
    valid = payloads.within(rows, at, 4 + counts * kind.itemsize, present)
    starts = np.where(valid, at + 4, payloads.starts[rows])
    return FlatVectors(payloads, rows, starts, np.where(valid, counts, 0), valid, kind)


@dataclass(frozen=True)
class FlatTables:
    """One table from each of some messages. Fields are numbered by slot; a union takes two."""

    payloads: Payloads
    rows: Integers
    starts: Integers
    vtables: Integers
    vtable_sizes: Integers
    """Zero where the table is absent, so that all of its fields are too."""

    @classmethod
    def at(cls, payloads: Payloads, rows: Integers, starts: Integers, present: Mask) -> "FlatTables":
        vtables = starts - payloads.read(rows, starts, "i4", present)
        sizes = payloads.read(rows, vtables, "u2", present).astype(np.int64)
        valid = payloads.within(rows, vtables, sizes, present)
        payloads.reject(rows[valid & ((sizes < 4) | (sizes % 2 == 1))], "a table's field list is damaged")
        return cls(payloads, rows, starts, vtables, np.where(valid, sizes, 0))

    @property
    def intact(self) -> Mask:
        """Whether each table's message has shown no fault so far."""
        return self.payloads.intact[self.rows]

    def where(self, keep: Mask) -> "FlatTables":
        parts = (self.rows, self.starts, self.vtables, self.vtable_sizes)
        return FlatTables(self.payloads, *(part[keep] for part in parts))

    def reject(self, faulty: Mask | bool, reason: str) -> None:
        """Note a fault in the messages of some tables."""
        self.payloads.reject(self.rows[np.broadcast_to(faulty, self.rows.shape)], reason)

    def require(self, slot: int, name: str) -> None:
        self.reject(~self.has(slot), f"the required field {name} is absent")

    def has(self, slot: int) -> Mask:
        return self._field(slot)[1]

    def scalar(self, slot: int, dtype: str, default: int = 0) -> Values:
        at, present = self._field(slot)
        return self.payloads.read(self.rows, at, dtype, present, default)

    def vector(self, slot: int, dtype: str) -> FlatVectors:
        return _vectors(self.payloads, self.rows, *self._target(slot), dtype)

    def string(self, slot: int) -> FlatVectors:
        return self.vector(slot, "u1")

    def table(self, slot: int, wanted: Mask | bool = True) -> "FlatTables":
        at, present = self._target(slot)
        return FlatTables.at(self.payloads, self.rows, at, present & wanted)

    def _field(self, slot: int) -> tuple[Integers, Mask]:
        """Where a field lies in each table, and whether it is present."""
        entry = 4 + 2 * slot
        distance = self.payloads.read(self.rows, self.vtables + entry, "u2", entry + 2 <= self.vtable_sizes)
        return self.starts + distance, distance != 0

    def _target(self, slot: int) -> tuple[Integers, Mask]:
        """Where an offset field points in each table, and whether it is present."""
        at, present = self._field(slot)
        return at + self.payloads.read(self.rows, at, "u4", present), present
