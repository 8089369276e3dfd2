"""What the lake holds that a stored run is placed again from: its start, its spectrum map and its motors' logs."""

import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES
from buslake.lake.sql.relations import Relation, Scanner, literal
from buslake.lake.sql.sessions import open_for_query
from buslake.lake.sql.text import no_rows
from buslake.neutron.geometry.motors import is_wanting, reading_of
from buslake.neutron.records import Motor, MotorReading
from buslake.neutron.runs import InstrumentRun
from buslake.neutron.schemas.run_control import SpectrumMap
from buslake.neutron.tables import GEOMETRIES, LAST_TIME_NS, LOGS, RUN_STARTS, StoredTable

_RECENT_NS = 86_400 * 10**9


def stored_texts(lake: Lake, instrument: str, run_id: str) -> dict[str, str] | None:
    """A run's row of `run_starts`, unless it is lost."""
    sql = f"FROM neutron.stored WHERE instrument = {literal(instrument)} AND run_id = {literal(run_id)}"
    rows = _select(lake, RUN_STARTS, sql).to_pylist()
    return {name: text or "" for name, text in rows[0].items()} if rows else None


def stored_map(lake: Lake, geometry_id: str | None) -> SpectrumMap | None:
    """The detector-spectrum map that went into some stored pixels, if one did."""
    if geometry_id is None:
        return None
    sql = f"""
    SELECT DISTINCT spectrum, pixel_id FROM (
        FROM neutron.stored WHERE geometry_id = {literal(geometry_id)}
        QUALIFY bool_or(spectrum IS DISTINCT FROM pixel_id OR component IS NULL) OVER ()
    ) WHERE spectrum IS NOT NULL"""
    rows = _select(lake, GEOMETRIES, sql)
    spectra, detectors = (column.to_numpy() for column in rows.columns)
    return SpectrumMap(spectra, detectors, len(rows)) if len(rows) else None


def readings(lake: Lake, instrument: str, run: InstrumentRun) -> list[MotorReading]:
    """What the stored logs say of a run's motors. Older files are read only for those at rest for a day."""
    motors = [reading.motor for reading in run.start.motors]
    found = _readings(lake, instrument, run, motors, run.start.start_ns - _RECENT_NS)
    if quiet := [motor for motor in motors if is_wanting(found[motor])]:
        found |= _readings(lake, instrument, run, quiet, 0)
    # A value that was forgotten since does not take a position away.
    return [old if found[old.motor].value is None else found[old.motor] for old in run.start.motors]


def _readings(
    lake: Lake, instrument: str, run: InstrumentRun, motors: Sequence[Motor], since_ns: int
) -> dict[Motor, MotorReading]:
    start_ns = run.start.start_ns
    until_ns = LAST_TIME_NS if run.end_ns is None else max(run.end_ns, start_ns + 1)
    names = ", ".join(literal(motor.source.rpartition(":")[2].lower()) for motor in motors)
    sql = f"""
    WITH wanted AS NOT MATERIALIZED (
        SELECT topic, source, epoch_ns(time) AS t, kafka_offset, value FROM neutron.stored
        WHERE instrument = {literal(instrument)} AND lower(split_part(source, ':', -1)) IN ({names})
            AND isfinite(value) AND t >= {since_ns} AND t < {until_ns}
    )
    SELECT topic, source, list(t ORDER BY t, kafka_offset), list(value ORDER BY t, kafka_offset) FROM (
        FROM wanted WHERE t > {start_ns} UNION ALL
        SELECT topic, source, unnest(max({{t: t, o: kafka_offset, v: value}})) FROM wanted
        WHERE t <= {start_ns} GROUP BY topic, source
    ) GROUP BY topic, source"""
    topics, sources, times, values = _select(lake, LOGS, sql, (since_ns, until_ns)).columns
    logs = list(zip(topics.to_pylist(), sources.to_pylist(), strict=True))
    end_ns = run.end_ns if run.end_ns is not None and run.end_ns <= time.time_ns() else None
    found = {}
    for motor in motors:
        row = _log_of(motor, logs)
        found[motor] = (
            MotorReading(motor)
            if row is None
            else reading_of(
                motor, np.asarray(times[row].values), np.asarray(values[row].values), start_ns, end_ns
            )
        )
    return found


def _log_of(motor: Motor, logs: Sequence[tuple[str, str]]) -> int | None:
    """Which log, by topic and source, is a motor's. An IDF may leave out the prefix of a name, as in IN:LET:Theta."""
    named = [row for row, (_, source) in enumerate(logs) if source == motor.source]
    on_topic = [row for row in named if logs[row][0] == motor.topic]
    ending = f":{motor.source.lower()}"
    loose = [row for row, (_, source) in enumerate(logs) if f":{source.lower()}".endswith(ending)]
    rows = on_topic or named or ([] if motor.topic else loose)
    return rows[0] if len(rows) == 1 else None


def _select(lake: Lake, table: StoredTable, sql: str, span: tuple[int, int] = (0, LAST_TIME_NS)) -> pa.Table:
    """Run a query in which `neutron.stored` is the files of a table that touch a span of time."""

    def build(scanner: Scanner) -> str:
        files = {
            key: file
            for key, file in scanner.files(table.folder).items()
            if not file.span or (file.span[0] < span[1] and span[0] <= file.span[1])
        }
        return scanner.scan_files(files) if files else no_rows(table.columns)

    stored = Relation("neutron", "stored", build, [FILES + table.folder])
    with open_for_query(lake, lambda _: [stored], {}, "") as connection:
        return connection.sql(sql).to_arrow_table()
