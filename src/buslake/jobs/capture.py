"""The capture job: Kafka neutron streams into the lake, until something ends it."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
from duckdb import DuckDBPyConnection

from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.base import counted
from buslake.jobs.summaries.capture import CaptureSummary, summarise
from buslake.neutron.capture.loop import Capture, CaptureOutcome, CaptureStatus
from buslake.neutron.capture.raw_decoding import decode_raw_messages
from buslake.neutron.capture.shutdown import stop_requests
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.sql import picture_queries

FIRST_MAPPING_S = 5.0
MAPPING_EVERY_S = 60.0

logger = logging.getLogger("buslake.capture")


def run(
    settings: CaptureSettings,
    runner: Runner,
    watch: Callable[[Capture], None] | None = None,
) -> CaptureSummary:
    """Join the stream, then follow it until the capture ends. `watch` is called after each new mapping."""
    started = time.monotonic()
    secrets = {
        key: runner.secret(name, name.partition(":")[2]) for key, name in settings.kafka_secrets.items()
    }
    with stop_requests() as stop, Capture(settings, secrets, stop, refresh_mapping) as capture:
        seconds = FIRST_MAPPING_S
        display = _StatusDisplay(runner)
        runner.call(join_stream, capture)
        while not capture.outcome.ending:
            if capture.restorer.has_work:
                runner.call(restore_stream, capture)
            runner.call(follow_stream, capture, seconds, display)
            runner.call(refresh_mapping, capture.lake)
            if watch:
                watch(capture)
            seconds = min(seconds * 2, MAPPING_EVERY_S)
        return summarise(capture, time.monotonic() - started)


def join_stream(capture: Capture) -> bool:
    """Check the topics, and commit the offsets to read from. An older lake's raw messages are decoded too."""
    if joined := capture.join():
        decode_raw_messages(capture.lake)
    return joined


def restore_stream(capture: Capture) -> CaptureOutcome:
    """Read again the messages whose rows a repair found lost."""
    capture.restore()
    return capture.outcome


def follow_stream(capture: Capture, seconds: float, show: Callable[[CaptureStatus], None]) -> CaptureOutcome:
    """Read and commit for a while. After a failure it goes on from the last commit."""
    capture.follow(seconds, show)
    return capture.outcome


def draw_pictures(capture: Capture) -> Iterator[tuple[str, str, bytes]]:
    """The key, title and PNG of each live picture that has something to show."""
    from buslake import plot, query

    run = capture.live_run
    subject = capture.instrument + (f", run {run.start.name}" if run else "")
    for key, title, kind, queries in picture_queries.pictures(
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


class _StatusDisplay:
    """Shows each status. The log gets the first few, each change of state, and then one now and again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._count = 0
        self._state = ""

    def __call__(self, status: CaptureStatus) -> None:
        run = f"run {status.run.start.name}" if status.run else "no run"
        if status.run and status.run.end_ns is not None and status.run.end_ns <= time.time_ns():
            run += " has ended"
        text = f"{status.events_per_s:,.0f} events/s, lag {counted(status.lag, 'message')}, {run}"
        # The text is shown as Markdown too, and parts of it come from the network.
        text = re.sub(r"[^\w ,.:/-]", "?", status.outage or text)
        self._runner.progress(status.messages_read, status.messages_read + status.lag, text)
        state = "" if status.outage else run
        if self._count < 10 or self._count % 30 == 0 or state != self._state:
            logger.info("%s", text)
        self._count += 1
        self._state = state
