"""Finding which updates and runs lost rows. What the records hold is written again; a capture does the rest."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from buslake.lake.log.records import REJECTS, table_of
from buslake.lake.upkeep.loss import Loss
from buslake.neutron import tables
from buslake.neutron.records import (
    GEOMETRY_SIZES,
    INPUTS,
    LOST_STREAMS,
    STREAM_STATES,
    LostUpdate,
    UpdateRecord,
    lost_starts_of,
    lost_updates_of,
    recorded_days,
    source_path,
    updates_of,
)
from buslake.neutron.rows import day_folder, encoding_of, file_name, from_dicts, run_rows, update_rows
from buslake.neutron.runs import stored_runs
from buslake.neutron.tables import MINUTE_NS, StoredTable

_BY_FOLDER = {table.folder: table for table in (*tables.OF_MESSAGES, tables.UPDATES, tables.GAPS)}


def record_lost_updates(loss: Loss) -> None:
    states = loss.transaction.snapshot.items(STREAM_STATES) if loss.files else {}
    lost: defaultdict[tuple[str, str], Counter[date | None]] = defaultdict(Counter)
    for key, file in loss.files.items():
        for owner, rows in file.parts:
            if owner in states:
                day = None if table_of(key) == REJECTS else date(*map(int, key.split("/")[-4:-1]))
                lost[owner, table_of(key)][day] += rows
    for (stream, folder), rows_by_day in lost.items():
        instrument = states[stream].instrument
        if folder == REJECTS:
            found = _record_rejects(loss, stream)
        else:
            found = _mend_table(loss, stream, instrument, _BY_FOLDER[folder], list(filter(None, rows_by_day)))
        if found < rows_by_day.total():
            _record_gap(loss, stream, instrument, f"{rows_by_day.total() - found:,} rows of {folder}")
    _record_lost_streams(loss)
    for instrument in {state.instrument for state in states.values()}:
        _mend_runs(loss, instrument)


def _record_gap(loss: Loss, stream: str, instrument: str, rows: str) -> None:
    """Report rows that no capture can restore, and leave a row in `neutron.gaps` that says so."""
    loss.report.beyond_restoring.append(
        f"{source_path(stream)}: {rows}, whose offsets are no longer on record"
    )
    gap = {"reason": f"the lake lost {rows}", "noticed_at": time.time_ns(), "instrument": instrument}
    loss.transaction.write(
        tables.GAPS.folder, file_name(), from_dicts(tables.GAPS, [gap]), stream, encoding_of(tables.GAPS)
    )


def _record_lost_streams(loss: Loss) -> None:
    """After the log went back, have the streams that it has lost altogether start at the beginning."""
    if not loss.report.log_damage:
        return
    instruments: set[str] = set()
    for key in loss.report.stray:
        if table_of(key) in (tables.UPDATES.folder, tables.RUNS.folder):
            with suppress(OSError, pa.ArrowException, ValueError), loss.store.open(key) as stream:
                instruments.update(pq.ParquetFile(stream).read(["instrument"])["instrument"].to_pylist())
    for instrument in instruments:
        loss.transaction.put(LOST_STREAMS, instrument.casefold(), True)
        loss.report.to_restore.append(
            f"what was captured of {instrument} since then, if Kafka still holds that"
        )


def _records(loss: Loss, stream: str, days: Iterable[str]) -> dict[int, UpdateRecord]:
    sections = (loss.transaction.snapshot.items(updates_of(stream, day)) for day in days)
    return {int(update_id): record for section in sections for update_id, record in section.items()}


def _mend_table(loss: Loss, stream: str, instrument: str, table: StoredTable, days: list[date]) -> int:
    """Compare what is left of a table with its updates' records, and return how many rows those account for."""
    # A file is dated when it is begun, and its update may be committed after midnight.
    records = _records(loss, stream, {str(day + timedelta(n)) for day in days for n in (0, 1)})
    nearby = {f"{day + timedelta(n):%Y/%m/%d}" for day in days for n in (-1, 0, 1)}
    held: Counter[int] = Counter()
    for rows in loss.surviving(table.folder, {"update_id"}, stream, nearby):
        held.update({c["values"]: c["counts"] for c in rows["update_id"].value_counts().to_pylist()})
    short = {
        number: record for number, record in records.items() if held[number] < record.rows.get(table.name, 0)
    }
    found = sum(record.rows[table.name] - held[number] for number, record in short.items())
    if table in tables.OF_MESSAGES:
        for number, record in short.items():
            _record_update(loss, stream, number, record, table.name, held[number])
        return found
    if table is tables.UPDATES:
        short |= _inferred_records(loss, stream, nearby, {*held, *records})
    by_day: defaultdict[str, list[dict[str, object]]] = defaultdict(list)
    for number, record in short.items():
        by_day[day_folder(record.committed_ns)] += update_rows(instrument, number, record)[table]
    for day, rows_of_day in by_day.items():
        loss.transaction.write(
            table.folder, f"{day}/000000", from_dicts(table, rows_of_day), stream, encoding_of(table)
        )
    return sum(map(len, by_day.values()))


def _inferred_records(loss: Loss, stream: str, days: set[str], known: set[int]) -> dict[int, UpdateRecord]:
    """Stand-ins for updates that are off the record. Without their minutes, SQL would not show their events."""
    records: dict[int, UpdateRecord] = {}
    for rows in loss.surviving(
        tables.PULSE_MESSAGES.folder, {"update_id", "pulse_time", "events"}, stream, days
    ):
        times = rows["pulse_time"].cast(pa.int64()).to_pylist()
        for number, time_ns, events in zip(
            rows["update_id"].to_pylist(), times, rows["events"].to_pylist(), strict=True
        ):
            if number not in known:
                counts = {tables.UPDATES.name: 1, tables.EVENTS.name: 0}
                record = records.setdefault(
                    number,
                    UpdateRecord(
                        chunk=0,
                        committed_ns=time_ns,
                        messages=0,
                        pulse_minutes=[],
                        rows=counts,
                        offsets=[],
                        gaps=[],
                    ),
                )
                record.rows[tables.EVENTS.name] += events
                if time_ns // MINUTE_NS not in record.pulse_minutes:
                    record.pulse_minutes.append(time_ns // MINUTE_NS)
    return records


def _record_rejects(loss: Loss, stream: str) -> int:
    surviving = loss.surviving(REJECTS, {"topic", "partition", "offset"}, stream)
    places = [
        (row["topic"], row["partition"], row["offset"]) for rows in surviving for row in rows.to_pylist()
    ]
    found = 0
    for number, record in _records(loss, stream, recorded_days(loss.transaction.snapshot, stream)).items():
        if expected := record.rows.get(REJECTS, 0):
            held = sum(record.has_message(*place) for place in places)
            if held < expected:
                _record_update(loss, stream, number, record, REJECTS, held)
                found += expected - held
    return found


def _record_update(loss: Loss, stream: str, number: int, record: UpdateRecord, table: str, held: int) -> None:
    section = lost_updates_of(stream)
    earlier = loss.transaction.get(section, str(number)) or LostUpdate(record, {})
    loss.transaction.put(section, str(number), LostUpdate(record, earlier.rows_held | {table: held}))
    if shown := loss.transaction.get(INPUTS, source_path(stream)):
        loss.transaction.put(INPUTS, source_path(stream), replace(shown, status="lost"))
    day = day_folder(record.committed_ns).replace("/", "-")
    loss.report.to_restore.append(f"{source_path(stream)}, as captured on {day}, if Kafka still holds that")


def _mend_runs(loss: Loss, instrument: str) -> None:
    """Write the lost rows of `neutron.runs` again, and record the runs whose start message is needed."""
    transaction = loss.transaction
    runs = [run for run in stored_runs(transaction.snapshot, instrument) if not run.start.is_forgotten]
    owners = loss.owners(lambda table: table == tables.RUNS.folder)
    rows, parts = run_rows(instrument, [run for run in runs if f"{instrument}/{run.run_id}" in owners])
    transaction.write(tables.RUNS.folder, file_name(), rows, parts, encoding_of(tables.RUNS))

    def held(table: StoredTable, column: str, owner: str | None) -> set[object] | None:
        if not loss.owners(lambda folder: folder == table.folder):
            return None
        return {
            value
            for rows in loss.surviving(table.folder, {column}, owner)
            for value in rows[column].unique().to_pylist()
        }

    with_texts = held(tables.RUN_STARTS, "run_id", instrument)
    geometries = held(tables.GEOMETRIES, "geometry_id", None)
    for run in runs:
        geometry_id = run.start.geometry_id
        lacks_geometry = bool(geometry_id and geometries is not None and geometry_id not in geometries)
        if geometry_id and lacks_geometry:
            transaction.delete(GEOMETRY_SIZES, geometry_id)
        if lacks_geometry or (with_texts is not None and run.run_id not in with_texts):
            transaction.put(lost_starts_of(instrument), run.run_id, run.start.title)
            loss.report.to_restore.append(
                f"the start of {instrument} run {run.start.title}, if Kafka still holds it"
            )
