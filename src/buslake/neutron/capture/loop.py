"""A capture from its takeover of a stream to its end: it reads, and commits on time."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Self

from buslake.lake.lake import Lake
from buslake.neutron.capture.aliases import record_runs_of_new_aliases
from buslake.neutron.capture.checks import PulseChecks
from buslake.neutron.capture.committer import Committer, TakenOverError
from buslake.neutron.capture.endings import CAUGHT_UP, EndConditions, Ending
from buslake.neutron.capture.merger import Merger
from buslake.neutron.capture.progress import CaptureOutcome, CaptureStatus, RateMeter
from buslake.neutron.capture.restoring import Restorer
from buslake.neutron.capture.run_store import RunStore
from buslake.neutron.capture.stored_messages import end_of_stored
from buslake.neutron.capture.takeover import Takeover
from buslake.neutron.capture.transitions import RunTransitions
from buslake.neutron.geometry.pixels import PixelLocator
from buslake.neutron.kafka.cluster import POLL_S, KafkaCluster, StoppedError
from buslake.neutron.kafka.filler import Filler, Unread, after_gaps
from buslake.neutron.kafka.reader import StreamReader
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.run_search import RunFilter
from buslake.neutron.kafka.topics import stream_of
from buslake.neutron.records import OffsetRanges, TopicState, unread_of
from buslake.neutron.runs import InstrumentRun
from buslake.neutron.schemas.run_control import RunCommand, RunStart
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.tables import HISTOGRAM_MESSAGES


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
        self._ours = RunFilter(self.stream)
        self._takeover = Takeover(self.lake, cluster, self.stream, settings, self._ours)
        self._checks = PulseChecks()
        self._topics_of_runs: set[str] = set()
        """Those that the run starts read so far name."""
        self._topics_planned: set[str] = set()
        self._has_placed_runs = False
        self._reader: StreamReader | None = None
        self._meter = RateMeter(self.outcome)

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

    def notices(self) -> Iterator[str]:
        """What looked wrong in the stream, though nothing had to be set aside."""
        reader = self._reader
        for name, count in sorted(self._ours.ignored.items()):
            yield (
                f"{count:,} of the run topic's starts were ignored, as they are {name}'s. If that is this "
                "instrument, capture again with --alias to store them"
            )
        if reader and (absent := self._topics_of_runs - reader.topic_names):
            yield f"a run names topics that the broker lacks, or will not show: {', '.join(sorted(absent))}"
        yield from self._checks.notices(bool(reader and not reader.lag and self.outcome.ending is CAUGHT_UP))

    def join(self) -> bool:
        """Take the stream over. Returns False if a request to stop came first."""
        settings = self.settings
        stream = self.stream
        try:
            state, self.outcome.resumed = self._takeover.join(self._writer)
        except StoppedError:
            self.outcome.ending = Ending("stopped before it began")
            return False
        self._topics_planned = set(stream.names)
        grace_ns = round(settings.grace * 1e9)
        self._runs = RunStore(self.lake, state.instrument, stream.listener, grace_ns, self._locator)
        self._transitions = RunTransitions(self._runs, stream, settings, state.since_ns)
        self._committer = self._open.enter_context(closing(Committer(self.lake, stream, state, self._record)))
        merger = Merger(self.lake, stream.key, state.instrument, stop=self._stop, remap=self._remap)
        self._merger = self._open.enter_context(closing(merger))
        self.restorer = Restorer(self.lake, self._cluster, stream, self._runs, self.outcome.gaps)
        self._ends = EndConditions(settings, self._stop)
        self._commit_due = time.monotonic() + (settings.update_every or float("inf"))
        return True

    def restore(self) -> None:
        """Read again what a repair found lost. A request to stop leaves the rest for the next capture."""
        with suppress(StoppedError):
            restore = partial(self.restorer.restore, self._merger.count_update)
            self._cluster.retry(restore, self.settings.broker_timeout)
        self.outcome.rows_restored = self.restorer.rows_restored
        if self.outcome.rows_restored:
            self._runs.place_earlier_runs()

    def follow(
        self, seconds: float, show: Callable[[CaptureStatus], None], until_first_data: bool = False
    ) -> None:
        """Capture until the end, or until some seconds have passed and something new is committed.

        With `until_first_data` the first events or histograms are committed at once, and end the call too.
        """
        until = time.monotonic() + seconds
        committed = False
        try:
            while not self.outcome.ending:
                reader = self._reader = self._reader or self._prepare_reader(show)
                self._read(reader)
                ending = self._ends.reason(reader)
                update = self._committer.update
                if (
                    until_first_data
                    and update
                    and (update.counts.events or update.counts.rows[HISTOGRAM_MESSAGES.name])
                ):
                    until = 0
                if ending or not until or self._should_commit(reader):
                    committed |= self._commit_and_finish_runs(reader, is_last=bool(ending))
                    if self._lacks_topics and ending in (None, CAUGHT_UP):
                        self._drop_reader()
                        continue
                    self.outcome.ending = self._ending_by_run() or ending
                self._report(show, reader.lag, reader.outage)
                if committed and not self.outcome.ending and time.monotonic() > until:
                    return
        except TakenOverError as error:
            self.outcome.ending = Ending(str(error), failed=True)
        except BaseException:
            self._committer.discard()  # the next attempt reads it again
            self._drop_reader()
            raise
        self._end_merging()

    @property
    def _lacks_topics(self) -> bool:
        return not self._topics_of_runs <= self._topics_planned

    def _record(self, commands: list[RunCommand]) -> None:
        if own := self._ours.own(commands):
            self._runs.record(own)
        for layout in (command.layout for command in own if isinstance(command, RunStart)):
            self._topics_of_runs.update(*self.stream.wanted_in(layout).values())

    def _prepare_reader(self, show: Callable[[CaptureStatus], None]) -> StreamReader:
        """Add the topics that runs have named, and fill in what is wanted. The reader goes on from there."""
        self._committer.reload()
        if not self._has_placed_runs:
            self._runs.place_released_runs(self._stop)
            self._has_placed_runs = True
        with suppress(StoppedError):
            state = self._committer.state
            self._cluster.retry(
                partial(
                    record_runs_of_new_aliases, self.lake, self._cluster, self.stream, state, self._record
                ),
                self.settings.broker_timeout,
            )
            self._fill(show)
            if self._lacks_topics:
                self._takeover.add_topics(self._committer.state)
                self._committer.reload()
                self._topics_planned |= self._topics_of_runs
                self._ends.forget_ends()
                self._fill(show)
        find_cut = partial(end_of_stored, self.lake, self._cluster, self.stream.key)
        return StreamReader(self._cluster, self.stream, self._committer.state.topics, find_cut)

    def _fill(self, show: Callable[[CaptureStatus], None]) -> None:
        """If the capture ends meanwhile, the next one goes on with this."""
        topics = self._committer.state.topics
        unread = self.lake.log.head().items(unread_of(self.stream.key))
        with closing(Filler(self._cluster, topics, unread)) as filler:
            if not filler.lag:
                return
            before = self.outcome.counts.messages
            self._checks.end_stretch()
            with suppress(StoppedError):
                read = partial(self._cluster.retry, filler.read, self.settings.broker_timeout)
                while not self._ends.time_is_up and (messages := read()) is not None:
                    self._committer.take(messages)
                    if self._update_is_due():
                        self._commit(topics, *filler.progress())
                    self._report(show, filler.lag)
            self._commit(topics, *filler.progress())
        self._checks.end_stretch()
        self.outcome.messages_filled += self.outcome.counts.messages - before
        self._runs.place_earlier_runs()

    def _end_merging(self) -> None:
        if self.outcome.ending and not self.outcome.ending.failed:
            self._merger.finish()
        self._merger.close()
        self.outcome.files_merged = self._merger.files_merged
        self.outcome.damage = self._merger.damage

    def _read(self, reader: StreamReader) -> None:
        with suppress(StoppedError):  # the end conditions see the same request
            if not self._stop.is_set():
                self._committer.take(reader.read(min(self.settings.update_every or POLL_S, POLL_S)))

    def _update_is_due(self) -> bool:
        update = self._committer.update
        return time.monotonic() >= self._commit_due or bool(update and update.full)

    def _should_commit(self, reader: StreamReader) -> bool:
        """Whether the interval is over, or there is a reason to commit before that."""
        if self._update_is_due() or reader.wants_commit or self._lacks_topics:
            return True
        return bool(self._transitions.fully_read(reader))

    def _commit_and_finish_runs(self, reader: StreamReader, is_last: bool) -> bool:
        """Commit what was read, then finish the runs that it completes. Returns whether anything was new."""
        self._committer.drain()  # the workers may hold a stop, which decides what is finished
        finished = [] if self._lacks_topics else self._transitions.fully_read(reader)
        topics, unread = reader.states(), {}
        if reader.gaps:
            ends = (run.end_ns or 0 for run in self._runs.runs if run.start.finished[self.stream.listener])
            known = self.lake.log.head().items(unread_of(self.stream.key))
            unread = after_gaps(self._cluster, topics, known, reader.gaps, max(ends, default=0))
        committed = self._commit(topics, unread, [], reader.gaps)
        reader.gaps = []
        self._runs.follow_motors(at_once=bool(finished) or is_last)
        self.outcome.runs |= {run.run_id: run for run in self._runs.unfinished}
        if finished:
            self._transitions.finish(finished)
        return committed

    def _commit(
        self, topics: list[TopicState], unread: Unread, filled: OffsetRanges, gaps: list[Gap]
    ) -> bool:
        if ends_chunk := time.monotonic() >= self._commit_due:
            self._commit_due = max(self._commit_due + self.settings.update_every, time.monotonic())
        self._committer.drain()
        update = self._committer.commit(
            topics, gaps, self._transitions.workspaces(), ends_chunk, unread, filled
        )
        self.outcome.gaps += gaps
        if update:
            self._merger.count_update()
            self._checks.add(update.checks)
            self._checks.compare_with(self._runs.runs)
            self.outcome.add(update)
        return update is not None

    def _ending_by_run(self) -> Ending | None:
        """The ending under the run transition "stop", once the awaited run is finished."""
        run = self._transitions.stopped_after
        return Ending(f"run {run.start.title} ended") if run else None

    def _report(self, show: Callable[[CaptureStatus], None], lag: int, outage: str | None = None) -> None:
        if measured := self._meter.measure(self._committer.update):
            show(CaptureStatus(*measured, lag, self.live_run, outage))

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
