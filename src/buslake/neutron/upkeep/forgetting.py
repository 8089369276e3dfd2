"""Forgetting neutron data. A stream keeps its offsets, so no capture reads that data again."""

import itertools
from collections.abc import Iterator
from datetime import date

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from buslake.errors import SettingsError
from buslake.lake.log.records import REJECTS
from buslake.lake.parquet.selection import Condition, Mask, Rows, is_in
from buslake.lake.upkeep.erasure import Erasure
from buslake.neutron import tables
from buslake.neutron.records import (
    GEOMETRY_SIZES,
    STREAM_STATES,
    ForgottenSpan,
    forgotten_of,
    lost_updates_of,
    source_path,
    starts_of,
    unread_of,
)
from buslake.neutron.row_selection import EARLIEST_NS, LATEST_NS, TIME_COLUMNS, rows_in
from buslake.neutron.runs import InstrumentRun, stored_runs, windows
from buslake.neutron.tables import MINUTE_NS
from buslake.neutron.upkeep.standing import sparing_the_last

_Span = tuple[int, int]


def forget_streams(erasure: Erasure) -> None:
    selectors = erasure.selectors
    for table in selectors.tables or []:
        if table.startswith("neutron/") and table not in TIME_COLUMNS:
            raise SettingsError(
                f"{table.replace('/', '.')} goes with its runs; forget those by run or by age"
            )
    states = erasure.transaction.snapshot.items(STREAM_STATES)
    for instrument in {state.instrument for state in states.values()}:
        streams = [key for key, state in states.items() if state.instrument == instrument]
        _forget_of_instrument(erasure, instrument, streams)
    _forget_unused_geometries(erasure)


def _forget_of_instrument(erasure: Erasure, instrument: str, streams: list[str]) -> None:
    selectors = erasure.selectors
    name = selectors.names.get("run")
    cutoff_ns = LATEST_NS
    if selectors.before:
        cutoff_ns = min(max((selectors.before - date(1970, 1, 1)).days * 1440 * MINUTE_NS, 0), LATEST_NS)
    runs = stored_runs(erasure.transaction.snapshot, instrument)
    chosen = [run for run in runs if name in (None, run.start.title, run.run_id)]
    selected = [stream for stream in streams if selectors.has_input(source_path(stream))]
    if name and not chosen:
        return
    for stream, table in itertools.product(selected, filter(selectors.has_table, TIME_COLUMNS)):
        erasure.recognised = True
        spans = list(_spans_of(erasure, stream, table, runs, chosen)) if name else [(EARLIEST_NS, LATEST_NS)]
        for since_ns, until_ns in spans:
            _forget_span(erasure, stream, ForgottenSpan(table, since_ns, min(until_ns, cutoff_ns)))
    if selected and selectors.tables is None and not name:
        erasure.drop(tables.UPDATES.folder, Rows(selected, conditions=(_all_before(cutoff_ns),)))
    if selected == streams and selectors.tables is None:
        ended = [run for run in chosen if not selectors.before or (run.end_ns or LATEST_NS) <= cutoff_ns]
        _forget_runs(erasure, instrument, [run for run in ended if not run.start.is_forgotten])


def _spans_of(
    erasure: Erasure, stream: str, table: str, runs: list[InstrumentRun], chosen: list[InstrumentRun]
) -> Iterator[_Span]:
    """The times of some runs, as the view of a table gives them."""
    run_ids = {run.run_id for run in chosen}
    for since_ns, until_ns, run in windows(runs, with_grace=table == tables.HISTOGRAM_MESSAGES.folder):
        if run and run.run_id in run_ids and table != tables.GAPS.folder:
            yield since_ns, until_ns
            if table == REJECTS:
                yield from _commits_during(erasure, stream, since_ns, until_ns)


def _commits_during(erasure: Erasure, stream: str, since_ns: int, until_ns: int) -> Iterator[_Span]:
    """When the pulses of a time were committed. A reject has no time of its own, but went with them."""
    for rows in erasure.read(tables.UPDATES.folder, {"committed_at", "pulse_minutes"}, stream):
        times = rows["committed_at"].cast(pa.int64()).to_pylist()
        for committed_ns, minutes in zip(times, rows["pulse_minutes"].to_pylist(), strict=True):
            during = any(since_ns // MINUTE_NS <= minute <= until_ns // MINUTE_NS for minute in minutes)
            if during and committed_ns and committed_ns + MINUTE_NS > until_ns:
                yield committed_ns - 1000, committed_ns + MINUTE_NS


def _forget_span(erasure: Erasure, stream: str, span: ForgottenSpan) -> None:
    if span.since_ns >= span.until_ns:
        return
    rows = sparing_the_last(erasure, stream, span, rows_in(stream, span))
    erasure.drop(span.table, rows)
    section, key = forgotten_of(stream), f"{span.table}/{span.since_ns}"
    snapshot = erasure.transaction.snapshot
    if is_held := erasure.count(span.table, rows) or snapshot.items(lost_updates_of(stream)):
        erasure.inputs.add(source_path(stream))
    unread = (part for parts in snapshot.items(unread_of(stream)).values() for part in parts)
    if is_held or any(part.status != "gone" and span.since_ns < part.until_ns for part in unread):
        earlier = erasure.transaction.get(section, key) or span
        erasure.transaction.put(section, key, replace(span, until_ns=max(span.until_ns, earlier.until_ns)))


def _all_before(cutoff_ns: int) -> Condition:
    """Select the updates that are wholly older than a time. SQL needs an update's row to show its events."""

    def test(rows: pa.Table) -> Mask:
        last_minutes = [max(minutes, default=0) for minutes in rows["pulse_minutes"].to_pylist()]
        committed_ns = rows["committed_at"].to_numpy().astype(np.int64)
        return np.asarray((committed_ns < cutoff_ns) & (np.array(last_minutes) < cutoff_ns // MINUTE_NS))

    return Condition(("committed_at", "pulse_minutes"), test)


def _forget_runs(erasure: Erasure, instrument: str, runs: list[InstrumentRun]) -> None:
    """Drop the rows that describe some runs. Their records stay, or their neighbours would get their times."""
    if not runs:
        return
    of_runs = Rows(
        conditions=(is_in("instrument", [instrument]), is_in("run_id", [run.run_id for run in runs]))
    )
    for table in (tables.RUNS, tables.RUN_STARTS):
        erasure.drop(table.folder, of_runs)
    for run in runs:
        start = replace(
            run.start,
            is_forgotten=True,
            geometry=None,
            geometry_id=None,
            geometry_note=None,
            components=None,
            motors=[],
        )
        erasure.transaction.put(starts_of(instrument), run.run_id, start)


def _forget_unused_geometries(erasure: Erasure) -> None:
    transaction = erasure.transaction
    before = set()
    after = set()
    for instrument in {state.instrument for state in transaction.snapshot.items(STREAM_STATES).values()}:
        for run_id, start in transaction.snapshot.items(starts_of(instrument)).items():
            before.add(start.geometry_id)
            after.add((transaction.get(starts_of(instrument), run_id) or start).geometry_id)
    if unused := set(filter(None, before - after)):
        erasure.drop(tables.GEOMETRIES.folder, Rows(conditions=(is_in("geometry_id", unused),)))
        for geometry_id in unused:
            transaction.delete(GEOMETRY_SIZES, geometry_id)
        for name in transaction.snapshot.names(starts_of("").name):
            transaction.depend_on(starts_of(name))  # a new run may be about to use one of them
