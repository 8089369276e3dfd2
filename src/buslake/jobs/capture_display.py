"""What a capture shows while it runs: its status, and pictures of what it has committed."""

import logging
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
from duckdb import DuckDBPyConnection

from buslake.jobs.runner import Runner
from buslake.jobs.summaries.base import counted, printable
from buslake.neutron.capture.loop import Capture
from buslake.neutron.capture.progress import CaptureStatus
from buslake.neutron.sql import picture_queries

LOG_EVERY_S = 60.0
_FIRST_PAUSE_S = 2.0

logger = logging.getLogger("buslake.capture")


class StatusDisplay:
    """Shows each status. The log gets each change of run or connection, and else ever fewer, down to one a minute."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._shown_at = self._logged_at = time.monotonic()
        self._events = 0.0
        """Since the last line of the log. Statuses come unevenly, so the mean of their rates would be wrong."""
        self._state = ""
        self._was_behind = False
        self._pause_s = _FIRST_PAUSE_S

    def __call__(self, status: CaptureStatus) -> None:
        run = "run " + re.sub(r"[^\w ,.:/-]", "?", status.run.start.title) if status.run else "no run"
        if status.run and status.run.end_ns is not None and status.run.end_ns <= time.time_ns():
            run += " has ended"

        def text(rate: float) -> str:
            return printable(
                status.outage or f"{rate:,.0f} events/s, lag {counted(status.lag, 'message')}, {run}"
            )

        self._runner.progress(
            status.messages_read, status.messages_read + status.lag, text(status.events_per_s)
        )
        now = time.monotonic()
        self._events += status.events_per_s * (now - self._shown_at)
        self._shown_at = now
        state = "outage" if status.outage else run
        has_caught_up = self._was_behind and not status.lag
        if state == self._state and not has_caught_up and now < self._logged_at + self._pause_s:
            return
        if self._state == "outage" != state:
            logger.info("the broker answers again")
            self._pause_s = _FIRST_PAUSE_S
        seconds = now - self._logged_at
        rate = self._events / seconds if self._state and seconds else status.events_per_s
        logger.log(
            logging.WARNING if status.outage else logging.INFO,
            "%s",
            text(rate),
        )
        self._events, self._logged_at = 0.0, now
        self._state, self._was_behind = state, bool(status.lag)
        self._pause_s = min(2 * self._pause_s, LOG_EVERY_S)


def draw_pictures(capture: Capture) -> Iterator[tuple[str, str, bytes]]:
    """The key, caption and PNG of each live picture that has something to show."""
    from buslake import plot, query

    run = capture.live_run
    subject = capture.instrument + (f", run {run.start.title}" if run else "")
    for key, title, kind, queries in picture_queries.pictures(
        capture.instrument, run and run.run_id, capture.stream.listener
    ):
        for sql in queries:
            if capture.told_to_stop:
                return
            if (rows := query.run(capture.settings.lake, sql, partial(_fetch, sql))).num_rows:
                caption = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC, {subject}"
                yield key, caption, plot.picture(rows, kind, printable(f"{title}\n{caption}"))
                break


def _fetch(sql: str, connection: DuckDBPyConnection) -> pa.Table:
    return connection.sql(sql).to_arrow_table()
