"""The `neutron` tables in SQL. Rows are stored without a run, and get theirs here, by their own time."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import msgspec

from buslake.lake.log.records import FILES
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Listing, Relation, Scanner
from buslake.lake.sql.text import no_rows
from buslake.neutron import tables
from buslake.neutron.records import (
    LAYOUTS,
    STREAM_STATES,
    UPDATES_PER_STREAM,
    WORKSPACES,
    layout_of,
    starts_of,
    stops_of,
)
from buslake.neutron.runs import InstrumentRun, incomplete_runs, sections_behind, stored_runs, windows
from buslake.neutron.sql import bin_queries, log_queries, pixel_queries, queries, reduction
from buslake.neutron.tables import StoredTable, declared

SOURCE_COLUMNS = declared("messages BIGINT, events BIGINT, rejected BIGINT")

_WINDOWS = declared(
    "instrument VARCHAR, with_grace BOOLEAN, since_ns BIGINT, until_ns BIGINT, run_name VARCHAR,"
    "run_id VARCHAR"
)
_STREAMS = declared(
    "instrument VARCHAR, listener VARCHAR, number BIGINT, tof_bin_ns BIGINT, ids_are_detectors BOOLEAN"
)
_OUTPUTS = declared(
    "name VARCHAR, instrument VARCHAR, listener VARCHAR, accumulation VARCHAR, run_id VARCHAR,"
    "n_periods BIGINT"
)
_FACTS = declared(
    "instrument VARCHAR, run_id VARCHAR, run_name VARCHAR, complete BOOLEAN, middle_ns BIGINT, over_ns BIGINT"
)
_SOURCES = declared("instrument VARCHAR, run_id VARCHAR, monitors VARCHAR, detectors VARCHAR")
_UNITS = declared("instrument VARCHAR, source VARCHAR, since_ns BIGINT, unit VARCHAR")
_AS_STORED = (tables.RUN_STARTS, tables.GEOMETRIES, tables.UPDATES, tables.GAPS, tables.RAW_MESSAGES)


def relations(snapshot: Snapshot) -> Iterator[Relation]:
    instruments = sorted({state.instrument for state in snapshot.items(STREAM_STATES).values()})
    if not instruments:
        return
    of_runs = [section(name).name for name in instruments for section in (starts_of, stops_of)]
    yield Relation("neutron", "run_windows", partial(_windows, instruments), of_runs)
    behind_facts = [section for name in instruments for section in sections_behind(name)]
    yield Relation("neutron", "run_facts", partial(_facts, instruments), behind_facts)
    yield Relation("neutron", "declared_sources", partial(_sources, instruments), [*of_runs, LAYOUTS.name])
    yield Relation("neutron", "declared_units", partial(_units, instruments), [*of_runs, LAYOUTS.name])
    yield Relation("neutron", "streams", _streams, [STREAM_STATES.name])
    yield Relation("neutron", "outputs", _outputs, [WORKSPACES.name])
    for table in _AS_STORED:
        yield _view(table.name, "{stored}", table)
    for table in (tables.CHOPPERS, tables.HISTOGRAM_MESSAGES, tables.IMAGES, *tables.STANDING):
        # A run's last histogram is often stamped a moment after the run's stop.
        yield _view(table.name, queries.run_by_time(with_grace=table is tables.HISTOGRAM_MESSAGES), table)
    yield _view("runs", queries.RUNS, tables.RUNS)
    has_maps = _has_files(snapshot, tables.SPECTRUM_MAPS)
    yield _view("run_maps", pixel_queries.RUN_MAPS, tables.SPECTRUM_MAPS)
    yield _view("run_pixels", pixel_queries.run_pixels(has_maps), tables.SPECTRUM_MAPS)
    yield _view("monitor_ids", pixel_queries.monitor_ids(has_maps), tables.SPECTRUM_MAPS)
    yield _view("pulse_messages", queries.PULSE_MESSAGES, tables.PULSE_MESSAGES)
    yield _view("events", queries.EVENTS, tables.EVENTS)
    yield _view("pulses", queries.PULSES, tables.EVENTS)
    yield _view("log_states", log_queries.LOG_STATES)
    has_units = any(layout.units for layout in snapshot.items(LAYOUTS).values())
    has_states = has_units or _has_files(snapshot, tables.ALARMS, tables.LOG_UNITS)
    yield _view("logs", log_queries.LOGS if has_states else log_queries.PLAIN_LOGS, tables.LOGS)
    yield _view("run_logs", log_queries.RUN_LOGS, tables.LOGS)
    yield _view("spectra", bin_queries.SPECTRA)
    yield _view("beams", reduction.BEAMS, tables.RUNS)
    yield _view("components", reduction.COMPONENTS, tables.RUNS)
    yield _view("pixels", reduction.PIXELS)
    yield _view("spectrum_geometry", reduction.SPECTRUM_GEOMETRY)
    yield _view("converted_events", reduction.CONVERTED_EVENTS)
    yield _view("converted_spectra", reduction.CONVERTED_SPECTRA)
    yield _view("histograms", bin_queries.HISTOGRAMS, tables.HISTOGRAM_MESSAGES)
    yield _view("workspaces", bin_queries.WORKSPACES, tables.HISTOGRAM_MESSAGES)


def _has_files(snapshot: Snapshot, *stored: StoredTable) -> bool:
    """Whether any of some tables ever had a file."""
    return any(snapshot.version(FILES + table.folder) for table in stored)


def _view(name: str, sql: str, table: StoredTable | None = None) -> Relation:
    """`{stored}` in the SQL stands for the table's files. A column that older files lack is NULL in them."""

    def build(scanner: Scanner) -> str:
        if table is None:
            return sql
        stored = " UNION ALL BY NAME ".join(
            filter(None, (no_rows(table.columns), scanner.scan(table.folder)))
        )
        text = (
            sql.replace("{in_any_run}", _is_any_monitor(scanner.snapshot)) if "{in_any_run}" in sql else sql
        )
        return text.replace("{stored}", stored)

    sections = [FILES + table.folder] if table else []
    return Relation("neutron", name, build, sections, sorted(set(re.findall(r"neutron\.\w+", sql))))


def _is_any_monitor(snapshot: Snapshot) -> str:
    """SQL for whether `source` is a monitor in any run. It is a quick test, ahead of that of the row's own run."""
    names = sorted({name for layout in snapshot.items(LAYOUTS).values() for name in layout.monitors})
    listed = ", ".join(f"decode(unhex('{_hex(name)}'))" for name in names)
    return f"source IN ({listed})" if names else "false"


def _hex(name: str) -> str:
    """A name from the network, in a form that can neither end a literal nor hold a separator."""
    return name.encode().hex().upper()


def _windows(instruments: list[str], scanner: Scanner) -> Listing:
    rows = []
    for instrument in instruments:
        runs = stored_runs(scanner.snapshot, instrument)
        for with_grace in (False, True):
            for since, until, run in windows(runs, with_grace):
                names = (run.start.title, run.run_id) if run and not run.start.is_forgotten else (None, None)
                rows.append(dict(zip(_WINDOWS, (instrument, with_grace, since, until, *names), strict=True)))
    return Listing(_WINDOWS, rows)


def _kept_runs(snapshot: Snapshot, instrument: str) -> list[InstrumentRun]:
    return [run for run in stored_runs(snapshot, instrument) if not run.start.is_forgotten]


def _facts(instruments: list[str], scanner: Scanner) -> Listing:
    """Each run's name and completeness, and by the clock of its messages its middle and its last moment."""
    rows = []
    for instrument in instruments:
        incomplete = incomplete_runs(scanner.snapshot, instrument)
        for run in _kept_runs(scanner.snapshot, instrument):
            start, times = run.start, (tables.LAST_TIME_NS, tables.LAST_TIME_NS)
            if run.closed_ns is not None:
                middle = (max(start.start_ns, start.sent_ns) + run.closed_ns) // 2
                times = (middle, min(run.closed_ns + start.grace_ns, tables.LAST_TIME_NS))
            row = (instrument, run.run_id, start.title, run.run_id not in incomplete, *times)
            rows.append(dict(zip(_FACTS, row, strict=True)))
    return Listing(_FACTS, rows)


def _sources(instruments: list[str], scanner: Scanner) -> Listing:
    """The sources that each run's structure puts under monitors and under detectors, between commas."""
    listed = {
        key: {
            kind: ",".join(["", *map(_hex, names), ""])
            for kind, names in (("monitors", layout.monitors), ("detectors", layout.detectors))
        }
        for key, layout in scanner.snapshot.items(LAYOUTS).items()
        if layout.monitors or layout.detectors
    }
    rows = [
        {"instrument": instrument, "run_id": run.run_id, **sources}
        for instrument in instruments
        for run in _kept_runs(scanner.snapshot, instrument)
        if (sources := listed.get(run.start.layout_id or ""))
    ]
    return Listing(_SOURCES, rows)


def _units(instruments: list[str], scanner: Scanner) -> Listing:
    """The units that run starts declare, wherever they differ from those declared before."""
    rows = []
    for instrument in instruments:
        known: dict[str, str] = {}
        for _, alike in groupby(_kept_runs(scanner.snapshot, instrument), lambda run: run.start.layout_id):
            start = next(alike).start
            units = layout_of(scanner.snapshot, start).units
            rows += [
                {"instrument": instrument, "source": source, "since_ns": start.start_ns, "unit": unit}
                for source, unit in sorted(units.items() - known.items())
            ]
            known |= units
    return Listing(_UNITS, rows)


def _streams(scanner: Scanner) -> Listing:
    rows = [
        msgspec.structs.asdict(state)
        | {"listener": key.rpartition("/")[2], "number": state.update_id // UPDATES_PER_STREAM}
        for key, state in scanner.snapshot.items(STREAM_STATES).items()
    ]
    return Listing(_STREAMS, rows)


def _outputs(scanner: Scanner) -> Listing:
    workspaces = scanner.snapshot.items(WORKSPACES).items()
    return Listing(_OUTPUTS, [{"name": name, **msgspec.structs.asdict(shown)} for name, shown in workspaces])
