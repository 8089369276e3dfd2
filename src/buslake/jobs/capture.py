"""The capture job: Kafka neutron streams into the lake, until something ends it."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from duckdb import DuckDBPyConnection

from buslake.errors import SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summary import Summary, counted, first_few
from buslake.neutron import tables
from buslake.neutron.capture.loop import Capture, Outcome, Status
from buslake.neutron.capture.shutdown import stop_requests
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.sql import picture_queries as live

FIRST_MAPPING_S = 5.0
MAPPING_EVERY_S = 60.0

logger = logging.getLogger("buslake.capture")


@dataclass
class CaptureSummary(Summary):
    instrument: str
    ending: str
    cut_short: bool
    resumed: bool
    seconds: float
    messages: int
    events: int
    logs: int
    chopper_times: int
    histograms: int
    kept_raw: dict[str, int]
    rejected: int
    first_rejects: list[str]
    gaps: list[str]
    runs: list[str]
    notices: list[str]

    @property
    def failed(self) -> bool:
        return bool(self.rejected or self.gaps or self.cut_short)

    def lines(self) -> list[str]:
        faults = [f"{self.rejected:,} rejected"] * bool(self.rejected)
        faults += [counted(len(self.gaps), "gap")] * bool(self.gaps)
        read = f"{counted(self.events, 'event')} in {counted(self.messages, 'message')}"
        lines = [f"{self.instrument}: {', '.join([read, *faults])}; {self.ending}"]
        others = {"log value": self.logs, "chopper time": self.chopper_times, "histogram": self.histograms}
        if any(others.values()):
            lines.append("Also " + ", ".join(counted(n, noun) for noun, n in others.items() if n))
        sections = {
            "Runs:": self.runs,
            "Kept in neutron.raw_messages:": [f"{n:,} of schema {name}" for name, n in self.kept_raw.items()],
            "The first in meta.rejects:": self.first_rejects,
            "In neutron.gaps:": self.gaps,
            "Notices:": self.notices,
        }
        for title, details in sections.items():
            lines += [title, *first_few(details)] if details else []
        return lines


def join_stream(capture: Capture) -> bool:
    """Check the topics, and commit the offsets to read from."""
    return capture.join()


def follow_stream(capture: Capture, seconds: float, show: Callable[[Status], None]) -> Outcome:
    """Read and commit for a while. After a failure it goes on from the last commit."""
    capture.follow(seconds, show)
    return capture.outcome


def draw_pictures(capture: Capture) -> Iterator[tuple[str, str, bytes]]:
    """The key, title and PNG of each live picture that has something to show."""
    from buslake import plot, query

    run = capture.live_run
    subject = capture.instrument + (f", run {run.start.name}" if run else "")
    for key, title, kind, queries in live.pictures(
        capture.instrument, run and run.run_id, capture.stream.listener
    ):
        for sql in queries:
            if capture.told_to_stop:
                return
            if (rows := query.run(capture.settings.lake, sql, partial(_fetch, sql))).num_rows:
                yield key, title, plot.picture(rows, kind, f"{subject}: {title.lower()}")
                break


def _fetch(sql: str, connection: DuckDBPyConnection) -> pa.Table:
    return connection.sql(sql).to_arrow_table()


def _no_blocks(name: str) -> str:
    raise SettingsError(
        f"the Secret block {name} needs Prefect; add --prefect, or give the secret as env:NAME"
    )


def run(
    settings: CaptureSettings,
    runner: Runner,
    load_block: Callable[[str], str] = _no_blocks,
    watch: Callable[[Capture], None] | None = None,
) -> CaptureSummary:
    """`watch` is called each time the mapping was refreshed."""
    started = time.monotonic()
    secrets = {key: _secret(key, name, load_block) for key, name in settings.kafka_secrets.items()}
    with stop_requests() as stop, Capture(settings, secrets, stop) as capture:
        seconds, display = FIRST_MAPPING_S, _Display(runner)
        runner.call(join_stream, capture)
        while not capture.outcome.ending:
            runner.call(follow_stream, capture, seconds, display)
            runner.call(refresh_mapping, capture.lake)
            if watch:
                watch(capture)
            seconds = min(seconds * 2, MAPPING_EVERY_S)
        return _summary(capture, time.monotonic() - started)


def _secret(key: str, name: str, load_block: Callable[[str], str]) -> str:
    kind, _, name = name.partition(":")
    if kind == "block":
        return load_block(name)
    if name not in os.environ:
        raise SettingsError(f"{key} is to come from the environment variable {name}, which is not set")
    return os.environ[name]


class _Display:
    """Shows each status. The log gets the first few, each change of state, and then one now and again."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._count, self._state = runner, 0, ""

    def __call__(self, status: Status) -> None:
        run = f"run {status.run.start.name}" if status.run else "no run"
        if status.run and status.run.end_ns is not None and status.run.end_ns <= time.time_ns():
            run += " has ended"
        text = f"{status.events_per_s:,.0f} events/s, lag {counted(status.lag, 'message')}, {run}"
        # The text is shown as Markdown too, and parts of it come from the network.
        text = re.sub(r"[^\w ,.:/-]", "?", status.trouble or text)
        self._runner.progress(status.messages_read, status.messages_read + status.lag, text)
        state = "" if status.trouble else run
        if self._count < 10 or self._count % 30 == 0 or state != self._state:
            logger.info("%s", text)
        self._count, self._state = self._count + 1, state


def _summary(capture: Capture, seconds: float) -> CaptureSummary:
    outcome, rows = capture.outcome, capture.outcome.tally.rows
    starts = [run.start for run in outcome.runs.values()]
    notices = capture.stream.notices + [f"run {s.name}: {s.geometry_note}" for s in starts if s.geometry_note]
    if outcome.resumed and "start_from" in capture.settings.model_fields_set:
        notices.insert(0, "this stream was captured before, so it resumed from its last commit")
    return CaptureSummary(
        instrument=capture.stream.instrument,
        ending=outcome.ending or "",
        cut_short=outcome.cut_short,
        resumed=outcome.resumed,
        seconds=round(seconds, 3),
        messages=outcome.tally.messages,
        events=rows[tables.EVENTS.name],
        logs=rows[tables.LOGS.name],
        chopper_times=rows[tables.CHOPPERS.name],
        histograms=rows[tables.HISTOGRAM_MESSAGES.name],
        kept_raw=dict(sorted(outcome.tally.raw.items())),
        rejected=outcome.tally.rejected,
        first_rejects=[
            f"{r.topic} partition {r.partition} offset {r.offset}: {r.reason}" for r in outcome.first_rejects
        ],
        gaps=[str(gap) for gap in outcome.gaps],
        runs=[start.name for start in starts],
        notices=notices,
    )
