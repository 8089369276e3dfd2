"""Decoders of the messages that start and stop runs: pl72 and 6s4t."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

import numpy as np
import xxhash

from buslake.neutron.records import StartRecord, StopRecord, StreamLayout
from buslake.neutron.schemas.batch import MessageBatch
from buslake.neutron.schemas.flatbuffer import FlatTables, Values
from buslake.neutron.structure import layout_in
from buslake.neutron.tables import LAST_TIME_NS

MAX_NAME_BYTES = 1024


@dataclass(frozen=True)
class SpectrumMap:
    spectra: Values
    detectors: Values
    declared: int
    """The message's n_spectra. A map counts only if this is the length of both arrays."""


@dataclass(frozen=True)
class RunStart:
    """A whole pl72 message: the record to store, and what is needed to locate its pixels."""

    run_id: str
    """The same for a start that is sent or read twice."""
    start: StartRecord
    texts: dict[str, str]
    """instrument_name, nexus_structure, filename and metadata."""
    spectrum_map: SpectrumMap
    row: int
    """The message's place in its batch."""
    layout: StreamLayout = field(default_factory=StreamLayout)


RunCommand = RunStart | StopRecord


def pl72(batch: MessageBatch, tables: FlatTables) -> Iterator[RunCommand]:
    starts = tables.scalar(0, "u8")
    stops = tables.scalar(1, "u8")
    periods = tables.scalar(9, "u4", default=1)
    slots = {"instrument_name": 3, "nexus_structure": 4, "filename": 8, "metadata": 11}
    strings = {name: tables.string(slot) for name, slot in slots.items()}
    mapping = tables.table(10)
    spectra = mapping.vector(0, "i4")
    detectors = mapping.vector(1, "i4")
    declared = mapping.scalar(2, "i4")
    for index, name, job_id, sent, start_ns in _commands(batch, tables, starts, name_slot=2, job_slot=5):
        row = int(tables.rows[index])
        texts = {key: vectors.text(index) for key, vectors in strings.items()}
        layout = layout_in(texts["nexus_structure"])
        start = StartRecord(
            name=name,
            job_id=job_id,
            start_ns=start_ns,
            stop_ns=_nanoseconds(int(stops[index])) or None,
            sent_ns=sent,
            n_periods=max(int(periods[index]), 1),
            file_stem=_file_stem(texts["filename"]),
            instrument_name=texts["instrument_name"][:MAX_NAME_BYTES],
            layout_id=layout.id,
        )
        identity = (name, job_id, int(starts[index]) or batch.messages[row].timestamp()[1])
        spectrum_map = SpectrumMap(spectra.one(index), detectors.one(index), int(declared[index]))
        if batch.payloads.intact[row]:
            run_id = xxhash.xxh3_64_hexdigest(repr(identity).encode())
            yield RunStart(run_id, start, texts, spectrum_map, row, layout)


def _file_stem(filename: str) -> str:
    """A file's name without its suffix and its folders, whichever kind of slash parts them."""
    return PureWindowsPath(filename[-MAX_NAME_BYTES:]).stem


def run_stop(batch: MessageBatch, tables: FlatTables) -> Iterator[RunCommand]:
    times = tables.scalar(0, "u8")
    for _, name, job_id, sent, stop_ns in _commands(batch, tables, times, name_slot=1, job_slot=2):
        yield StopRecord(name, job_id, stop_ns, sent)


def _commands(
    batch: MessageBatch, tables: FlatTables, times: Values, name_slot: int, job_slot: int
) -> Iterator[tuple[int, str, str, int, int]]:
    """The index, run name, job id, sending time and own time of each intact message. Time 0 means when sent."""
    names, jobs = tables.string(name_slot), tables.string(job_slot)
    too_long = np.maximum(names.counts, jobs.counts) > MAX_NAME_BYTES
    tables.reject(too_long, f"run_name or job_id is over the limit of {MAX_NAME_BYTES} bytes")
    instants = [_nanoseconds(value) for value in times.tolist()]
    tables.reject(np.array([at is None for at in instants]), "a time lies outside 1970 to 2261")
    for index, (row, sent) in enumerate(zip(tables.rows, batch.sent(tables.rows).tolist(), strict=True)):
        name, job_id = names.text(index), jobs.text(index)
        if batch.payloads.intact[row]:
            yield index, name, job_id, sent, instants[index] or sent


def _nanoseconds(value: int) -> int | None:
    """Convert a run time to nanoseconds, taking its unit from its size. Returns None if it is out of range.

    The schemas say milliseconds, but producers written for Mantid send finer units. The three ranges do
    not overlap for any date from 1973 to 2261.
    """
    if value < 10**14:
        nanoseconds = value * 10**6
    elif value < 10**17:
        nanoseconds = value * 10**3
    else:
        nanoseconds = value
    return nanoseconds if nanoseconds < LAST_TIME_NS else None
