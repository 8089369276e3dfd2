"""Keeps an instrument's runs in the lake.

Starts and stops are committed at once, ahead of the offsets that they were read at, so that a run shows
without delay. Storing one twice changes nothing, so both listeners of an instrument can store the same ones.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
import pyarrow as pa

from buslake.errors import ConflictError
from buslake.lake.lake import Lake
from buslake.lake.parquet.selection import Rows, is_in
from buslake.lake.transaction import Transaction
from buslake.neutron.geometry.pixels import PixelLocator
from buslake.neutron.records import (
    GEOMETRY_SIZES,
    LAYOUTS,
    StartRecord,
    StopRecord,
    lost_starts_of,
    starts_of,
    stops_of,
)
from buslake.neutron.rows import encoding_of, file_name, from_dicts, run_rows
from buslake.neutron.runs import InstrumentRun, resolve, stored_runs
from buslake.neutron.schemas.run_control import RunCommand, RunStart
from buslake.neutron.tables import GEOMETRIES, RUN_STARTS, RUNS, StoredTable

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
                    starts[command.run_id] = self._with_geometry(transaction, command)
                    transaction.declare(LAYOUTS, command.layout.id, command.layout)
                    texts.append({**command.texts, "instrument": self.instrument, "run_id": command.run_id})
                finished = {self._listener: False} | starts[command.run_id].finished
                starts[command.run_id] = msgspec.structs.replace(starts[command.run_id], finished=finished)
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
            if start.geometry_id and transaction.get(GEOMETRY_SIZES, start.geometry_id) is None:
                new = self._with_geometry(transaction, command)
                starts[command.run_id] = msgspec.structs.replace(
                    new, grace_ns=start.grace_ns, finished=start.finished
                )
            of_run = Rows([self.instrument], conditions=(is_in("run_id", [command.run_id]),))
            transaction.drop_rows(RUN_STARTS.folder, of_run)
            texts = {**command.texts, "instrument": self.instrument, "run_id": command.run_id}
            _write(transaction, RUN_STARTS, from_dicts(RUN_STARTS, [texts]), self.instrument)

        self._change(edit)

    def finish(self, runs: Sequence[InstrumentRun]) -> None:
        """Note that this listener has committed all the data of some runs."""

        def edit(
            transaction: Transaction, starts: dict[str, StartRecord], stops: dict[str, StopRecord]
        ) -> None:
            for run in runs:
                finished = starts[run.run_id].finished | {self._listener: True}
                starts[run.run_id] = msgspec.structs.replace(starts[run.run_id], finished=finished)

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
                runs = resolve(starts, stops.values())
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

    def _with_geometry(self, transaction: Transaction, command: RunStart) -> StartRecord:
        """The start's record, with its pixels located and stored. Runs with the same pixels share one copy."""
        found = self._locator.locate(command)
        if found.geometry_id and transaction.get(GEOMETRY_SIZES, found.geometry_id) is None:
            transaction.put(GEOMETRY_SIZES, found.geometry_id, found.rows.num_rows)
            _write(transaction, GEOMETRIES, found.rows, self.instrument)
        return msgspec.structs.replace(
            command.start,
            grace_ns=self._grace_ns,
            geometry=found.origin,
            geometry_id=found.geometry_id,
            geometry_note=found.note,
        )

    def _remember(self, runs: Sequence[InstrumentRun]) -> None:
        self.runs = [run for run in runs if self._listener in run.start.finished]
        self.unfinished = [run for run in self.runs if not run.start.finished[self._listener]]


def _write(transaction: Transaction, table: StoredTable, rows: pa.Table, owner: str) -> None:
    transaction.write(table.folder, file_name(), rows, owner, encoding_of(table))
