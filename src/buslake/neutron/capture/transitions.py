"""Mantid's run transitions: which run the live workspace shows, and when a run is over."""

import time

from buslake.neutron.capture.run_store import RunStore
from buslake.neutron.kafka.cluster import Partition
from buslake.neutron.kafka.reader import StreamReader
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import Workspace
from buslake.neutron.runs import InstrumentRun, run_at
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.tables import LAST_TIME_NS


class RunTransitions:
    def __init__(
        self, runs: RunStore, stream: InstrumentStream, settings: CaptureSettings, since_ns: int
    ) -> None:
        self._runs = runs
        self._stream = stream
        self._since_ns = since_ns
        self._mode = settings.run_transition
        self._grace_ns = round(settings.grace * 1e9)
        self._end_offsets: dict[tuple[str, int], dict[Partition, int]] = {}
        """By run id and end of grace: the partitions' ends, as the broker first gave them after that time."""
        self.stopped_after: InstrumentRun | None = None
        """In the mode "stop", the finished run that ends the capture."""

    def live(self) -> InstrumentRun | None:
        """The run to show: in the mode "stop" the first still to finish, else the one in progress."""
        if self._mode == "stop":
            if self.stopped_after:
                return self.stopped_after
            if followed := self._followed():
                return followed[0]
        return run_at(self._runs.runs, time.time_ns())

    def workspaces(self) -> dict[str, Workspace]:
        """The live workspace, and in the mode "rename" one more for each run that has just ended."""
        name = self._stream.output_name
        workspaces = {name: self._workspace(self.live())}
        if self._mode == "rename":
            now = time.time_ns()
            for run in self._followed():
                if run.end_ns is not None and run.end_ns <= now:
                    workspaces[f"{name}_{run.start.title}"] = self._workspace(run)
        return workspaces

    def fully_read(self, reader: StreamReader) -> list[InstrumentRun]:
        """The unfinished runs whose grace is over, and of which no partition holds more.

        The reader must have reached the ends that the broker gave after the grace, so neither a dead
        broker nor a wrong time in a message can end a run early.
        """
        done = []
        awaited = self.live() if self._mode == "stop" else None
        for run in self._runs.unfinished:
            if awaited and run is not awaited and run.start.start_ns >= (awaited.end_ns or LAST_TIME_NS):
                break
            if run.closed_ns is not None and (deadline := run.closed_ns + self._grace_ns) <= reader.ends_ns:
                end_offsets = self._end_offsets.setdefault((run.run_id, deadline), reader.ends)
                if reader.reached(end_offsets, deadline):
                    done.append(run)
        return done

    def finish(self, runs: list[InstrumentRun]) -> None:
        """Record runs as finished. Their data must be committed first."""
        awaited = [run for run in self._followed()[:1] if run in runs]
        self._runs.finish(runs)
        finished = {run.run_id for run in runs}
        self._end_offsets = {key: ends for key, ends in self._end_offsets.items() if key[0] not in finished}
        if self._mode == "stop" and awaited:
            self.stopped_after = awaited[0]

    def _workspace(self, run: InstrumentRun | None) -> Workspace:
        return Workspace(
            instrument=self._runs.instrument,
            listener=self._stream.listener,
            accumulation=self._stream.accumulation,
            run_id=run.run_id if run else None,
            n_periods=run.start.n_periods if run else 1,
        )

    def _followed(self) -> list[InstrumentRun]:
        """The unfinished runs, except those that were over before the stream was joined."""
        return [
            run for run in self._runs.unfinished if run.closed_ns is None or run.closed_ns > self._since_ns
        ]
