"""A capture from its claim to its end: read, commit on time, and know when to stop."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from buslake.lake.lake import Lake
from buslake.lake.rejects import Reject
from buslake.neutron.capture.committer import Committer, TakenOverError
from buslake.neutron.capture.run_store import RunBook
from buslake.neutron.capture.takeover import claim
from buslake.neutron.capture.transitions import Transitions
from buslake.neutron.capture.update import Tally
from buslake.neutron.geometry.pixels import Locator
from buslake.neutron.kafka.cluster import Cluster, Partition, StoppedError
from buslake.neutron.kafka.reader import Reader
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.topics import stream_of
from buslake.neutron.runs import Run
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.tables import EVENTS

STATUS_EVERY_S = 1.0
_REJECTS_QUOTED = 10


class Status(NamedTuple):
    events_per_s: float
    messages_read: int
    lag: int
    """Messages that the broker holds and the capture has not read."""
    run: Run | None
    trouble: str | None


@dataclass
class Outcome:
    """What a capture has committed so far."""

    tally: Tally = field(default_factory=Tally)
    gaps: list[Gap] = field(default_factory=list)
    first_rejects: list[Reject] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)
    resumed: bool = False
    ending: str | None = None
    cut_short: bool = False
    """Whether it ended for a fault, with the stream not read as far as was asked."""


class Capture:
    """Call `join`, then `follow` until the outcome has an ending. After an error either can be repeated."""

    def __init__(self, settings: CaptureSettings, secret: Mapping[str, str], stop: threading.Event) -> None:
        self.settings, self.stream, self.outcome = settings, stream_of(settings), Outcome()
        self.lake = Lake.shared(settings.lake)
        self._stop, self._writer = stop, secrets.token_hex(8)
        self._locator = Locator(settings.idf_folder, self.stream.instrument)
        self._open = ExitStack()
        cluster = Cluster(self.stream.address, {**settings.kafka, **secret}, stop)
        self._cluster = self._open.enter_context(closing(cluster))
        self._reader: Reader | None = None
        self._first_ends: dict[Partition, int] | None = None
        self._shown = (time.monotonic(), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._open:
            self._drop_reader()

    @property
    def told_to_stop(self) -> bool:
        return self._stop.is_set()

    @property
    def live_run(self) -> Run | None:
        return self._transitions.live()

    @property
    def instrument(self) -> str:
        """The instrument as the lake spells it."""
        return self._book.instrument

    def join(self) -> bool:
        """Claim the stream, and say whether that was done before any request to stop."""
        settings, stream = self.settings, self.stream
        try:
            checkpoint, tally = claim(self.lake, self._cluster, stream, settings, self._writer)
        except StoppedError:
            self.outcome.ending = "stopped before it began"
            return False
        self.outcome.resumed = tally is None
        self.outcome.tally.add(tally or Tally())
        grace_ns = round(settings.grace * 1e9)
        self._book = RunBook(self.lake, checkpoint.instrument, stream.listener, grace_ns, self._locator)
        self._transitions = Transitions(self._book, stream, settings, checkpoint.since_ns)
        self._committer = self._open.enter_context(
            closing(Committer(self.lake, stream, checkpoint, self._book))
        )
        self._joined = time.monotonic()
        self._commit_due = self._joined + (settings.update_every or float("inf"))
        return True

    def follow(self, seconds: float, show: Callable[[Status], None]) -> None:
        """Capture until the end, or until some seconds have passed and something new is committed."""
        until, committed = time.monotonic() + seconds, False
        try:
            if self._reader is None:
                self._committer.reload()
                self._reader = Reader(self._cluster, self.stream, self._committer.checkpoint.topics)
            while not self.outcome.ending:
                committed |= self._turn(self._reader)
                self._report(self._reader, show)
                if committed and time.monotonic() > until:
                    return
        except TakenOverError as error:
            self.outcome.ending, self.outcome.cut_short = str(error), True
        except BaseException:
            self._committer.discard()  # the next attempt reads it again
            self._drop_reader()
            raise

    def _turn(self, reader: Reader) -> bool:
        committer, transitions = self._committer, self._transitions
        with suppress(StoppedError):
            committer.take(reader.read())
        ending = self._ending(reader)
        due = time.monotonic() >= self._commit_due
        early = reader.gaps or (committer.update and committer.update.full)
        if not (ending or due or early or transitions.read_through(reader)):
            return False
        committer.drain()
        if due:
            self._commit_due = max(self._commit_due + self.settings.update_every, time.monotonic())
        finished = transitions.read_through(reader)
        committed = self._commit(reader, ends_chunk=due)
        if finished:
            transitions.finish(finished)
        if run := transitions.stopped_after:
            ending = f"run {run.start.name} ended"
        self.outcome.ending = ending
        self.outcome.cut_short = bool(ending and ending in (reader.trouble, reader.dead_end))
        return committed

    def _commit(self, reader: Reader, ends_chunk: bool) -> bool:
        outcome = self.outcome
        update = self._committer.commit(
            reader.states(), reader.gaps, self._transitions.workspaces(), ends_chunk
        )
        outcome.runs |= {run.run_id: run for run in self._book.unfinished}
        outcome.gaps += reader.gaps
        reader.gaps = []
        if update:
            outcome.tally.add(update.tally)
            quoted = update.rejects[: _REJECTS_QUOTED - len(outcome.first_rejects)]
            outcome.first_rejects += [reject._replace(payload=None) for reject in quoted]
        return update is not None

    def _ending(self, reader: Reader) -> str | None:
        settings = self.settings
        if self._stop.is_set():
            return "stopped on request"
        if reader.dead_end or reader.trouble_s > settings.broker_timeout:
            return reader.dead_end or reader.trouble
        if settings.duration and time.monotonic() - self._joined >= settings.duration:
            return reader.trouble or f"{settings.duration:g} s have passed"
        if (settings.until_caught_up or not settings.update_every) and reader.ends_ns and not reader.trouble:
            # The ends as first seen: those of a busy stream would recede for ever.
            self._first_ends = self._first_ends or reader.ends
            if reader.reached(self._first_ends):
                return "caught up"
        return None

    def _report(self, reader: Reader, show: Callable[[Status], None]) -> None:
        now, (then, events_then) = time.monotonic(), self._shown
        if now - then >= STATUS_EVERY_S or self.outcome.ending:
            tallies = [self.outcome.tally, *([update.tally] if (update := self._committer.update) else [])]
            events = sum(tally.rows[EVENTS.name] for tally in tallies)
            self._shown = (now, events)
            rate, messages = max(events - events_then, 0) / (now - then), sum(t.messages for t in tallies)
            show(Status(rate, messages, reader.lag, self.live_run, reader.trouble))

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
