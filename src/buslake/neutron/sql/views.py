"""The `neutron` tables in SQL. Rows are stored without a run, and get theirs here, by their own time."""

import re
from collections.abc import Iterator
from functools import partial

import msgspec

from buslake.lake.log.records import FILES
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Listing, Relation, Scanner
from buslake.neutron import tables
from buslake.neutron.records import STREAM_STATES, UPDATES_PER_STREAM, WORKSPACES, starts_of, stops_of
from buslake.neutron.runs import stored_runs, windows
from buslake.neutron.sql import queries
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
_AS_STORED = (
    tables.RUNS,
    tables.RUN_STARTS,
    tables.GEOMETRIES,
    tables.UPDATES,
    tables.GAPS,
    tables.RAW_MESSAGES,
)


def relations(snapshot: Snapshot) -> Iterator[Relation]:
    instruments = sorted({state.instrument for state in snapshot.items(STREAM_STATES).values()})
    if not instruments:
        return
    sections = [section(name).name for name in instruments for section in (starts_of, stops_of)]
    yield Relation("neutron", "run_windows", partial(_windows, instruments), sections)
    yield Relation("neutron", "streams", _streams, [STREAM_STATES.name])
    yield Relation("neutron", "outputs", _outputs, [WORKSPACES.name])
    for table in _AS_STORED:
        yield _view(table.name, "{stored}", table)
    for table in (tables.EVENTS, tables.PULSE_MESSAGES):
        yield _view(table.name, queries.RUN_BY_UPDATE, table)
    for table in (tables.LOGS, tables.CHOPPERS, tables.HISTOGRAM_MESSAGES):
        # A run's last histogram is often stamped a moment after the run's stop.
        yield _view(table.name, queries.run_by_time(with_grace=table is tables.HISTOGRAM_MESSAGES), table)
    yield _view("pulses", queries.PULSES)
    yield _view("run_logs", queries.RUN_LOGS)
    yield _view("pixels", queries.PIXELS)
    yield _view("spectra", queries.SPECTRA)
    yield _view("histograms", queries.HISTOGRAMS, tables.HISTOGRAM_MESSAGES)
    yield _view("workspaces", queries.WORKSPACES, tables.HISTOGRAM_MESSAGES)


def _view(name: str, sql: str, table: StoredTable | None = None) -> Relation:
    def build(scanner: Scanner) -> str:
        return sql.replace("{stored}", scanner.scan(table.folder, empty=table.columns)) if table else sql

    # A view that reads another view's files is rebuilt with that view, which it also names.
    sections = [FILES + table.folder] if table and table.name == name else []
    return Relation("neutron", name, build, sections, sorted(set(re.findall(r"neutron\.\w+", sql))))


def _windows(instruments: list[str], scanner: Scanner) -> Listing:
    rows = []
    for instrument in instruments:
        runs = stored_runs(scanner.snapshot, instrument)
        for with_grace in (False, True):
            for since, until, run in windows(runs, with_grace):
                names = (run.start.name, run.run_id) if run and not run.start.is_forgotten else (None, None)
                rows.append(dict(zip(_WINDOWS, (instrument, with_grace, since, until, *names), strict=True)))
    return Listing(_WINDOWS, rows)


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
