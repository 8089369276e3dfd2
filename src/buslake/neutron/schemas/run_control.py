"""Decoders of the messages that start and stop runs: pl72 and 6s4t."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from buslake.neutron.records import StartRecord, StopRecord
from buslake.neutron.schemas.batch import MessageBatch
from buslake.neutron.schemas.flatbuffer import Tables, Values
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
    run_id: str
    """The same for a start that is sent or read twice."""
    start: StartRecord
    texts: dict[str, str]
    """instrument_name, nexus_structure, filename and metadata."""
    spectrum_map: SpectrumMap
    row: int
    """The message's place in its batch."""


RunCommand = RunStart | StopRecord


def pl72(batch: MessageBatch, tables: Tables) -> Iterator[RunCommand]:
    starts, stops, periods = tables.scalar(0, "u8"), tables.scalar(1, "u8"), tables.scalar(9, "u4", default=1)
    slots = {"instrument_name": 3, "nexus_structure": 4, "filename": 8, "metadata": 11}
    strings = {name: tables.string(slot) for name, slot in slots.items()}
    mapping = tables.table(10)
    spectra, detectors, declared = mapping.vector(0, "i4"), mapping.vector(1, "i4"), mapping.scalar(2, "i4")
    for index, name, job_id, sent, start_ns in _commands(batch, tables, starts, name_slot=2, job_slot=5):
        row = int(tables.rows[index])
        texts = {field: vectors.text(index) for field, vectors in strings.items()}
        start = StartRecord(
            name=name,
            job_id=job_id,
            start_ns=start_ns,
            stop_ns=_nanoseconds(int(stops[index])) or None,
            sent_ns=sent,
            n_periods=max(int(periods[index]), 1),
        )
        identity = (name, job_id, int(starts[index]) or batch.messages[row].timestamp()[1])
        spectrum_map = SpectrumMap(spectra.one(index), detectors.one(index), int(declared[index]))
        if batch.payloads.sound[row]:
            yield RunStart(xxhash.xxh3_64_hexdigest(repr(identity).encode()), start, texts, spectrum_map, row)


def run_stop(batch: MessageBatch, tables: Tables) -> Iterator[RunCommand]:
    times = tables.scalar(0, "u8")
    for _, name, job_id, sent, stop_ns in _commands(batch, tables, times, name_slot=1, job_slot=2):
        yield StopRecord(name, job_id, stop_ns, sent)


def _commands(
    batch: MessageBatch, tables: Tables, times: Values, name_slot: int, job_slot: int
) -> Iterator[tuple[int, str, str, int, int]]:
    """The index, run name, job id, sending time and own time of each sound message. Time 0 means now."""
    names, jobs = tables.string(name_slot), tables.string(job_slot)
    too_long = np.maximum(names.counts, jobs.counts) > MAX_NAME_BYTES
    tables.refuse(too_long, f"run_name or job_id is over the limit of {MAX_NAME_BYTES} bytes")
    instants = [_nanoseconds(value) for value in times.tolist()]
    tables.refuse(np.array([at is None for at in instants]), "a time lies outside 1970 to 2261")
    for index, (row, sent) in enumerate(zip(tables.rows, batch.sent(tables.rows).tolist(), strict=True)):
        name, job_id = names.text(index), jobs.text(index)
        if batch.payloads.sound[row]:
            yield index, name, job_id, sent, instants[index] or sent


def _nanoseconds(value: int) -> int | None:
    """The schemas say milliseconds, but producers written for Mantid send finer units.

    The three ranges do not overlap for any date from 1973 to 2261.
    """
    nanoseconds = value * (10**6 if value < 10**14 else 10**3 if value < 10**17 else 1)
    return nanoseconds if nanoseconds < LAST_TIME_NS else None
