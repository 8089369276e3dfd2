"""The run to be exported and its frames, as the `neutron` views give them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from numpy.typing import NDArray

from buslake.errors import SettingsError
from buslake.kernels import Integers
from buslake.lake.sql.text import literal

VIEWS = (
    "neutron.runs, run_starts, streams, pulses, pulse_messages, pixels, spectrum_geometry, components, "
    "beams, run_logs, choppers, histograms, histogram_messages"
)
"""All that an export reads through SQL."""
_NAMED_RUNS = 10


@dataclass(frozen=True)
class ExportedRun:
    connection: DuckDBPyConnection
    name: str
    run_id: str
    instrument: str
    job_id: str
    start_ns: int
    end_ns: int | None
    n_periods: int
    is_finished: bool
    is_complete: bool
    geometry_note: str | None

    def rows_of(self, view: str) -> str:
        """SQL for the run's rows in a view. The name is what lets DuckDB skip the rows of other runs."""
        columns = {"run_id": self.run_id, "instrument": self.instrument}
        if view != "run_starts":
            columns["run_name"] = self.name
        condition = " AND ".join(f"{name} = {sql_text(value)}" for name, value in columns.items())
        return f"(FROM neutron.{view} WHERE {condition})"

    def fetch(self, sql: str) -> list[Any]:
        return self.connection.sql(sql).fetchall()

    def columns(self, sql: str) -> list[NDArray[Any]]:
        return [np.asarray(column) for column in self.connection.sql(sql).fetchnumpy().values()]

    def stream(self, sql: str, rows: int = 1 << 16) -> Iterator[tuple[int, slice, pa.RecordBatch]]:
        """Batches of a result that is sorted by its column `number`, each with its number and its rows of those."""
        done: Counter[int] = Counter()
        for batch in self.connection.sql(sql).to_arrow_reader(rows):
            numbers = as_numpy(batch["number"])
            for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(batch)]):
                number = int(numbers[start])
                done[number] += stop - start
                yield number, slice(done[number] - (stop - start), done[number]), batch[start:stop]

    @cached_property
    def has_spectra(self) -> bool:
        """Whether the ids in its events are spectrum numbers that differ from its pixels' ids."""
        mapped = (
            f"FROM {self.rows_of('pixels')} WHERE spectrum IS DISTINCT FROM pixel_id "
            "AND instrument NOT IN (SELECT instrument FROM neutron.streams WHERE ids_are_detectors)"
        )
        return bool(self.fetch(f"SELECT 1 {mapped} LIMIT 1"))


class Frames(NamedTuple):
    """A run's pulses that are not vetoed, in order."""

    times_ns: Integers
    events: Integers
    """Those of detectors and monitors together."""
    periods: Integers
    """From 0."""
    charges: NDArray[np.float64]
    """NaN where none was sent."""
    vetoed: int
    vetoed_events: int


class Senders(NamedTuple):
    """What the messages that brought a run's events have in common."""

    update_ids: Integers
    is_monitor: dict[str, bool]
    """For each source, whether all that it sends counts for a monitor."""


def find_run(connection: DuckDBPyConnection, wanted: str) -> ExportedRun:
    """The one run that has a name, job id or run id, which may follow its instrument and a slash."""
    columns = (
        "run_name, run_id, instrument, job_id, epoch_ns(start_time), epoch_ns(end_time), n_periods, "
        "finished, complete, geometry_note, strftime(start_time, '%Y-%m-%d %H:%M:%S')"
    )
    for keys in ("run_id, run_name", "job_id"):
        rows = connection.execute(
            f"SELECT {columns} FROM neutron.runs WHERE $1 IN ({keys}) OR starts_with($1, instrument || '/') "
            f"AND $1[length(instrument) + 2:] IN ({keys}) ORDER BY start_time, instrument",
            [wanted],
        ).fetchall()
        if len(rows) == 1:
            return ExportedRun(connection, *rows[0][:-1])
        if rows:
            lines = [f"  --run {row[2]}/{row[1]}  (started {row[-1]})" for row in rows[-_NAMED_RUNS:]]
            which = "the newest of them" if len(rows) > _NAMED_RUNS else "one"
            raise SettingsError(
                "\n".join([f"{len(rows)} runs are named {wanted!r}; choose {which}:", *lines])
            )
    newest = connection.sql(f"SELECT run_name FROM neutron.runs ORDER BY start_time DESC LIMIT {_NAMED_RUNS}")
    names = ", ".join(repr(name) for (name,) in newest.fetchall()) or "none"
    raise SettingsError(f"no run is named {wanted!r}; the newest in neutron.runs are: {names}")


def frames_of(run: ExportedRun) -> Frames:
    times, events, periods, charges, vetoed, raw_events = run.columns(
        "SELECT epoch_ns(pulse_time) AS time_ns, (events + monitor_events)::BIGINT AS events, "
        "coalesce(period, 0) AS period, coalesce(proton_charge, 'NaN') AS charge, vetoed, raw_events "
        f"FROM {run.rows_of('pulses')} ORDER BY pulse_time"
    )
    good = ~vetoed
    return Frames(
        times[good],
        events[good],
        periods[good],
        charges[good],
        int(vetoed.sum()),
        int(raw_events[vetoed].sum()),
    )


def senders_of(run: ExportedRun) -> Senders:
    rows = run.fetch(
        "SELECT DISTINCT update_id, coalesce(source, ''), is_monitor "
        f"FROM {run.rows_of('pulse_messages')} WHERE events > 0 ORDER BY 2"
    )
    is_monitor: dict[str, bool] = {}
    for _, source, counts_for_monitor in rows:
        is_monitor[source] = is_monitor.get(source, True) and counts_for_monitor
    return Senders(np.unique(np.array([row[0] for row in rows], np.int64)), is_monitor)


def as_numpy(column: pa.Array) -> NDArray[Any]:
    """A view of numbers that have no NULL. `to_numpy` would import pandas, which is slow to start."""
    return np.from_dlpack(column)


def sql_text(value: str) -> str:
    """A literal that may hold a NUL, as a name from a message can."""
    return " || chr(0) || ".join(map(literal, value.split("\0")))
