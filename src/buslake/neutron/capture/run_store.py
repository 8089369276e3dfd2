"""Keeps an instrument's runs in the lake.

Starts and stops are committed at once, ahead of the offsets that they were read at, so that a run shows
without delay. Storing one twice changes nothing, so both listeners of an instrument can store the same ones.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import duckdb
import pyarrow as pa
from msgspec.structs import replace

from buslake.errors import ConflictError, DamagedLakeError
from buslake.lake.lake import Lake
from buslake.lake.parquet.selection import Rows, is_in
from buslake.lake.transaction import Transaction
from buslake.neutron.capture import placement
from buslake.neutron.geometry.motors import is_wanting
from buslake.neutron.geometry.pixels import PixelLocator, RunPixels
from buslake.neutron.records import (
    GEOMETRY_SIZES,
    LAYOUTS,
    STREAM_STATES,
    MotorReading,
    StartRecord,
    StopRecord,
    lost_starts_of,
    starts_of,
    stops_of,
)
from buslake.neutron.rows import encoding_of, file_name, from_dicts, run_rows
from buslake.neutron.runs import InstrumentRun, reopened, resolve, stored_runs
from buslake.neutron.schemas.run_control import RunCommand, RunStart
from buslake.neutron.tables import GEOMETRIES, RUN_STARTS, RUNS, StoredTable

_RUNS_PER_COMMIT = 50
_SHARE_FOR_MOTORS = 0.05
_READ_ATTEMPTS = 3

_Edit = Callable[[Transaction, dict[str, StartRecord], dict[str, StopRecord]], None]


class RunStore:
    """One listener's access to the stored starts and stops of an instrument."""

    def __init__(
        self, lake: Lake, instrument: str, listener: str, grace_ns: int, locator: PixelLocator
    ) -> None:
        self._lake = lake
        self.instrument = instrument
        self._listener = listener
        self._grace_ns = grace_ns
        self._locator = locator
        self._motors_due = 0.0
        self.runs: list[InstrumentRun] = []
        """The runs that this listener has met, in order of their start."""
        self.unfinished: list[InstrumentRun] = []
        self._remember(stored_runs(lake.snapshot(), instrument))

    def record(self, commands: Sequence[RunCommand]) -> None:
        """Commit the starts and stops that are new, and note that this listener has met those runs."""

        def edit(
            transaction: Transaction, starts: dict[str, StartRecord], stops: dict[str, StopRecord]
        ) -> None:
            texts = []
            for command in commands:
                if isinstance(command, StopRecord):
                    stops.setdefault(repr((command.job_id, command.name, command.stop_ns)), command)
                    continue
                if command.run_id not in starts:
                    found = self._locator.locate(command)
                    start = replace(command.start, grace_ns=self._grace_ns)
                    starts[command.run_id] = self._with_geometry(transaction, start, found)
                    transaction.declare(LAYOUTS, command.layout.id, command.layout)
                    texts.append(self._row(command.run_id, command.texts, found.idf))
                finished = {self._listener: False} | starts[command.run_id].finished
                starts[command.run_id] = replace(starts[command.run_id], finished=finished)
            _write(transaction, RUN_STARTS, from_dicts(RUN_STARTS, texts), self.instrument)

        self._change(edit)

    def store_again(self, command: RunStart) -> None:
        """Commit the texts and the pixels of a start, in place of any that are left."""

        def edit(
            transaction: Transaction, starts: dict[str, StartRecord], stops: dict[str, StopRecord]
        ) -> None:
            transaction.delete(lost_starts_of(self.instrument), command.run_id)
            if (start := starts[command.run_id]).is_forgotten:
                return
            found = self._locator.locate(command, start.motors)
            if start.geometry_id and transaction.get(GEOMETRY_SIZES, start.geometry_id) is None:
                starts[command.run_id] = self._with_geometry(transaction, start, found)
            is_its_idf = found.geometry_id == starts[command.run_id].geometry_id
            self._replace_texts(transaction, command.run_id, command.texts, found.idf if is_its_idf else None)

        self._change(edit)

    def follow_motors(self, at_once: bool) -> None:
        """Place the unfinished runs again whose logs now give other values.

        Unless that is wanted at once, it waits long enough to take little of a capture's time.
        """
        if at_once or time.monotonic() >= self._motors_due:
            began = time.monotonic()
            self._read_motors(self.unfinished)
            self._motors_due = began + (time.monotonic() - began) / _SHARE_FOR_MOTORS

    def place_earlier_runs(self) -> None:
        """After older messages were stored, place the runs again that lacked a log's value at their start."""
        self._read_motors([run for run in self.runs if any(map(is_wanting, run.start.motors))])

    def place_released_runs(self, stop: threading.Event) -> None:
        """Give the runs of a lake of format 1 their components, and the positions that it could not work out."""
        run_ids = [
            run.run_id
            for run in reversed(self.runs)
            if run.start.components is None and not run.start.is_forgotten
            if self._locator.can_place_again(run.start)
        ]
        for first in range(0, len(run_ids), _RUNS_PER_COMMIT):
            if stop.is_set():
                return
            batch = run_ids[first : first + _RUNS_PER_COMMIT]
            _unless_unreadable(partial(self._place, {run_id: [] for run_id in batch}))
            self._read_motors([run for run in self.runs if run.run_id in batch])

    def _read_motors(self, runs: Sequence[InstrumentRun]) -> None:
        def read(run: InstrumentRun) -> None:
            if (readings := placement.readings(self._lake, self.instrument, run)) != run.start.motors:
                self._place({run.run_id: readings})

        for run in runs:
            if run.start.motors and not run.start.is_forgotten:
                _unless_unreadable(partial(read, run))

    def _place(self, readings: Mapping[str, Sequence[MotorReading]]) -> None:
        """Commit the places of some stored runs, worked out anew with these readings of their motors."""

        def edit(
            transaction: Transaction, starts: dict[str, StartRecord], stops: dict[str, StopRecord]
        ) -> None:
            before = {starts[run_id].geometry_id for run_id in readings}
            for run_id, known in readings.items():
                start = starts[run_id]
                texts = placement.stored_texts(self._lake, self.instrument, run_id)
                is_lost = start.geometry_id and transaction.get(GEOMETRY_SIZES, start.geometry_id) is None
                if texts is None or is_lost:
                    continue  # a capture reads its start again
                mapping = placement.stored_map(self._lake, start.geometry_id)
                found = self._locator.locate_again(start, texts, mapping, known)
                if found.origin or not start.geometry:
                    starts[run_id] = self._with_geometry(transaction, start, found)
                    if found.idf and not texts.get("idf"):
                        self._replace_texts(transaction, run_id, texts, found.idf)
            self._drop_unused(transaction, before - {start.geometry_id for start in starts.values()})

        self._change(edit)

    def finish(self, runs: Sequence[InstrumentRun]) -> None:
        """Note that this listener has committed all the data of some runs."""

        def edit(
            transaction: Transaction, starts: dict[str, StartRecord], stops: dict[str, StopRecord]
        ) -> None:
            for run in runs:
                finished = starts[run.run_id].finished | {self._listener: True}
                starts[run.run_id] = replace(starts[run.run_id], finished=finished)

        self._change(edit)

    def _change(self, edit: _Edit) -> None:
        """Apply an edit to the starts and stops, and commit it with the rows of the runs that it changes."""
        start_section, stop_section = starts_of(self.instrument), stops_of(self.instrument)
        while True:  # a conflict means that another capture made progress
            with suppress(ConflictError), self._lake.transaction("capture") as transaction:
                transaction.depend_on(start_section)
                transaction.depend_on(stop_section)
                old_starts = transaction.snapshot.items(start_section)
                old_stops = transaction.snapshot.items(stop_section)
                starts, stops = dict(old_starts), dict(old_stops)
                edit(transaction, starts, stops)
                for key in stops.keys() - old_stops.keys():
                    transaction.put(stop_section, key, stops[key])
                before = {run.run_id: run for run in resolve(old_starts, old_stops.values())}
                runs = reopened(before, resolve(starts, stops.values()))
                self._store(transaction, [run for run in runs if run != before.get(run.run_id)])
                transaction.commit()
                self._remember(runs)
                return

    def _store(self, transaction: Transaction, runs: Sequence[InstrumentRun]) -> None:
        for run in runs:
            transaction.put(starts_of(self.instrument), run.run_id, run.start)
        rows, owners = run_rows(self.instrument, [run for run in runs if not run.start.is_forgotten])
        transaction.drop([owner for owner, _ in owners], [RUNS.folder])
        transaction.write(RUNS.folder, file_name(), rows, owners, encoding_of(RUNS))

    def _with_geometry(self, transaction: Transaction, start: StartRecord, found: RunPixels) -> StartRecord:
        """A start's record, with its pixels stored. Runs with the same pixels share one copy."""
        if found.geometry_id and transaction.get(GEOMETRY_SIZES, found.geometry_id) is None:
            transaction.put(GEOMETRY_SIZES, found.geometry_id, found.rows.num_rows)
            _write(transaction, GEOMETRIES, found.rows, self.instrument)
        return replace(
            start,
            geometry=found.origin,
            geometry_id=found.geometry_id,
            geometry_note=found.note,
            components=found.components,
            motors=found.motors,
        )

    def _drop_unused(self, transaction: Transaction, geometry_ids: set[str | None]) -> None:
        """Drop pixels that this instrument no longer uses, unless another does."""
        unused = set(filter(None, geometry_ids))
        for name in transaction.snapshot.names(starts_of("").name):
            if unused and name != self.instrument:
                transaction.depend_on(starts_of(name))
                unused -= {
                    start.geometry_id for start in transaction.snapshot.items(starts_of(name)).values()
                }
        for geometry_id in unused:
            transaction.delete(GEOMETRY_SIZES, geometry_id)
            transaction.drop_rows(GEOMETRIES.folder, Rows(conditions=(is_in("geometry_id", [geometry_id]),)))

    def _row(self, run_id: str, texts: Mapping[str, str], idf: str | None) -> dict[str, object]:
        return {**texts, "idf": idf, "instrument": self.instrument, "run_id": run_id}

    def _replace_texts(
        self, transaction: Transaction, run_id: str, texts: Mapping[str, str], idf: str | None
    ) -> None:
        of_run = Rows([self.instrument], conditions=(is_in("run_id", [run_id]),))
        transaction.drop_rows(RUN_STARTS.folder, of_run)
        _write(
            transaction, RUN_STARTS, from_dicts(RUN_STARTS, [self._row(run_id, texts, idf)]), self.instrument
        )

    def _remember(self, runs: Sequence[InstrumentRun]) -> None:
        self.runs = [run for run in runs if self._listener in run.start.finished]
        self.unfinished = [run for run in self.runs if not run.start.finished[self._listener]]


def place_released_runs(lake: Lake) -> None:
    """`RunStore.place_released_runs` for every stream, with no broker and no IDFs."""
    for key, state in lake.snapshot().items(STREAM_STATES).items():
        locator = PixelLocator(None, state.instrument)
        store = RunStore(lake, state.instrument, key.rpartition("/")[2], 0, locator)
        store.place_released_runs(threading.Event())


def _write(transaction: Transaction, table: StoredTable, rows: pa.Table, owner: str) -> None:
    transaction.write(table.folder, file_name(), rows, owner, encoding_of(table))


def _unless_unreadable(work: Callable[[], None]) -> None:
    """Do some work that queries the lake. A merge may overtake it, and a damaged file must not stop a capture."""
    for _ in range(_READ_ATTEMPTS):
        with suppress(duckdb.Error, ConflictError, DamagedLakeError):
            return work()
    return None
