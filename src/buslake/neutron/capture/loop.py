"""A capture from its takeover of a stream to its end: read, commit on time, and know when to stop."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

from buslake.lake.lake import Lake
from buslake.lake.rejects import Reject
from buslake.neutron.capture.committer import Committer, TakenOverError
from buslake.neutron.capture.merger import Merger
from buslake.neutron.capture.restoring import Restorer
from buslake.neutron.capture.run_store import RunStore
from buslake.neutron.capture.takeover import take_over
from buslake.neutron.capture.transitions import RunTransitions
from buslake.neutron.capture.update import CaptureCounts
from buslake.neutron.geometry.pixels import PixelLocator
from buslake.neutron.kafka.cluster import POLL_S, KafkaCluster, Partition, StoppedError
from buslake.neutron.kafka.reader import StreamReader
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.topics import stream_of
from buslake.neutron.runs import InstrumentRun
from buslake.neutron.settings import CaptureSettings

STATUS_EVERY_S = 1.0
_REJECTS_QUOTED = 10


class CaptureStatus(NamedTuple):
    events_per_s: float
    messages_read: int
    lag: int
    """Messages that the broker holds and the capture has not read."""
    run: InstrumentRun | None
    outage: str | None
    """Why the broker cannot be read at present, if it cannot."""


class Ending(NamedTuple):
    """Why a capture ended."""

    reason: str
    failed: bool = False
    """Whether a fault ended it, with the stream not read as far as was asked."""


@dataclass
class CaptureOutcome:
    """What a capture has committed so far."""

    counts: CaptureCounts = field(default_factory=CaptureCounts)
    gaps: list[Gap] = field(default_factory=list)
    first_rejects: list[Reject] = field(default_factory=list)
    runs: dict[str, InstrumentRun] = field(default_factory=dict)
    resumed: bool = False
    rows_restored: int = 0
    files_merged: int = 0
    damage: list[str] = field(default_factory=list)
    ending: Ending | None = None


class Capture:
    """Reads one stream into the lake.

    Call `join`, then `follow` until the outcome has an ending. After an error either can be repeated.
    """

    def __init__(
        self,
        settings: CaptureSettings,
        secret: Mapping[str, str],
        stop: threading.Event,
        remap: Callable[[Lake], object],
    ) -> None:
        """`remap` brings the mapping up to date. Another thread calls it, after it has merged files."""
        self.settings = settings
        self.stream = stream_of(settings)
        self.outcome = CaptureOutcome()
        self.lake = Lake.shared(settings.lake)
        self._stop = stop
        self._remap = partial(remap, self.lake)
        self._writer = secrets.token_hex(8)
        self._locator = PixelLocator(settings.idf_folder, self.stream.instrument, settings.facilities)
        self._open = ExitStack()
        cluster = KafkaCluster(self.stream.address, {**settings.kafka, **secret}, stop)
        self._cluster = self._open.enter_context(closing(cluster))
        self._reader: StreamReader | None = None
        self._first_ends: dict[Partition, int] | None = None
        self._reported_at = time.monotonic()
        self._reported_events = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._open:
            self._drop_reader()

    @property
    def told_to_stop(self) -> bool:
        return self._stop.is_set()

    @property
    def live_run(self) -> InstrumentRun | None:
        return self._transitions.live()

    @property
    def instrument(self) -> str:
        """The instrument as the lake spells it."""
        return self._runs.instrument

    def join(self) -> bool:
        """Take the stream over. Returns False if a request to stop came first."""
        settings = self.settings
        stream = self.stream
        try:
            state, counts = take_over(self.lake, self._cluster, stream, settings, self._writer)
        except StoppedError:
            self.outcome.ending = Ending("stopped before it began")
            return False
        self.outcome.resumed = counts is None
        self.outcome.counts.add(counts or CaptureCounts())
        grace_ns = round(settings.grace * 1e9)
        self._runs = RunStore(self.lake, state.instrument, stream.listener, grace_ns, self._locator)
        self._transitions = RunTransitions(self._runs, stream, settings, state.since_ns)
        self._committer = self._open.enter_context(closing(Committer(self.lake, stream, state, self._runs)))
        merger = Merger(self.lake, stream.key, state.instrument, stop=self._stop, remap=self._remap)
        self._merger = self._open.enter_context(closing(merger))
        self.restorer = Restorer(self.lake, self._cluster, stream, self._runs, self.outcome.gaps)
        self._joined = time.monotonic()
        self._commit_due = self._joined + (settings.update_every or float("inf"))
        return True

    def restore(self) -> None:
        """Read again what a repair found lost. A request to stop leaves the rest for the next capture."""
        with suppress(StoppedError):
            restore = partial(self.restorer.restore, self._merger.count_update)
            self._cluster.retry(restore, self.settings.broker_timeout)
        self.outcome.rows_restored = self.restorer.rows_restored
        self._runs.place_released_runs(self._stop)
        if self.outcome.rows_restored:
            self._runs.place_earlier_runs()

    def follow(self, seconds: float, show: Callable[[CaptureStatus], None]) -> None:
        """Capture until the end, or until some seconds have passed and something new is committed."""
        until = time.monotonic() + seconds
        committed = False
        try:
            if self._reader is None:
                self._committer.reload()
                self._reader = StreamReader(self._cluster, self.stream, self._committer.state.topics)
            while not self.outcome.ending:
                self._read(self._reader)
                ending = self._reason_to_end(self._reader)
                if ending or self._should_commit(self._reader):
                    committed |= self._commit_and_finish_runs(self._reader, is_last=bool(ending))
                    self.outcome.ending = self._ending_by_run() or ending
                self._report(self._reader, show)
                if committed and not self.outcome.ending and time.monotonic() > until:
                    return
        except TakenOverError as error:
            self.outcome.ending = Ending(str(error), failed=True)
        except BaseException:
            self._committer.discard()  # the next attempt reads it again
            self._drop_reader()
            raise
        self._end_merging()

    def _end_merging(self) -> None:
        if self.outcome.ending and not self.outcome.ending.failed:
            self._merger.finish()
        self._merger.close()
        self.outcome.files_merged = self._merger.files_merged
        self.outcome.damage = self._merger.damage

    def _read(self, reader: StreamReader) -> None:
        with suppress(StoppedError):  # `_reason_to_end` sees the same request
            self._committer.take(reader.read(min(self.settings.update_every or POLL_S, POLL_S)))

    def _should_commit(self, reader: StreamReader) -> bool:
        """Whether the interval is over, or there is a reason to commit before that."""
        if time.monotonic() >= self._commit_due or reader.gaps:
            return True
        if self._committer.update and self._committer.update.full:
            return True
        return bool(self._transitions.fully_read(reader))

    def _commit_and_finish_runs(self, reader: StreamReader, is_last: bool) -> bool:
        """Commit what was read, then finish the runs that it completes. Returns whether anything was new."""
        interval_over = time.monotonic() >= self._commit_due
        self._committer.drain()  # the workers may hold a stop, which decides what is finished
        if interval_over:
            self._commit_due = max(self._commit_due + self.settings.update_every, time.monotonic())
        finished = self._transitions.fully_read(reader)
        committed = self._commit(reader, ends_chunk=interval_over)
        self._runs.follow_motors(at_once=bool(finished) or is_last)
        self.outcome.runs |= {run.run_id: run for run in self._runs.unfinished}
        if finished:
            self._transitions.finish(finished)
        return committed

    def _commit(self, reader: StreamReader, ends_chunk: bool) -> bool:
        outcome = self.outcome
        update = self._committer.commit(
            reader.states(), reader.gaps, self._transitions.workspaces(), ends_chunk
        )
        outcome.gaps += reader.gaps
        reader.gaps = []
        if update:
            self._merger.count_update()
            outcome.counts.add(update.counts)
            quoted = update.rejects[: _REJECTS_QUOTED - len(outcome.first_rejects)]
            outcome.first_rejects += [reject._replace(payload=None) for reject in quoted]
        return update is not None

    def _reason_to_end(self, reader: StreamReader) -> Ending | None:
        """The ending that a request, a fault or the settings call for now, if any."""
        settings = self.settings
        if self._stop.is_set():
            return Ending("stopped on request")
        if reader.unreadable:
            return Ending(reader.unreadable, failed=True)
        time_is_up = settings.duration and time.monotonic() - self._joined >= settings.duration
        if reader.outage:
            if time_is_up or reader.outage_s > settings.broker_timeout:
                return Ending(reader.outage, failed=True)
            return None
        if time_is_up:
            return Ending(f"{settings.duration:g} s have passed")
        if (settings.until_caught_up or not settings.update_every) and self._caught_up(reader):
            return Ending("caught up")
        return None

    def _caught_up(self, reader: StreamReader) -> bool:
        """Whether the partitions were read to their ends as first seen. A busy stream's ends keep moving."""
        if not reader.ends_ns:
            return False
        self._first_ends = self._first_ends or reader.ends
        return reader.reached(self._first_ends)

    def _ending_by_run(self) -> Ending | None:
        """The ending under the run transition "stop", once the awaited run is finished."""
        run = self._transitions.stopped_after
        return Ending(f"run {run.start.name} ended") if run else None

    def _report(self, reader: StreamReader, show: Callable[[CaptureStatus], None]) -> None:
        """Show the status once a second, and at the end. It counts uncommitted messages too."""
        now = time.monotonic()
        elapsed = now - self._reported_at
        if elapsed < STATUS_EVERY_S and not self.outcome.ending:
            return
        events = self.outcome.counts.events
        messages = self.outcome.counts.messages
        if update := self._committer.update:
            events += update.counts.events
            messages += update.counts.messages
        rate = max(events - self._reported_events, 0) / elapsed
        self._reported_at = now
        self._reported_events = events
        show(CaptureStatus(rate, messages, reader.lag, self.live_run, reader.outage))

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
