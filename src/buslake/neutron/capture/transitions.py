"""Mantid's run transitions: which run the live workspace shows, and when a run is over."""

import time

from buslake.neutron.capture.run_store import RunBook
from buslake.neutron.kafka.cluster import Partition
from buslake.neutron.kafka.reader import Reader
from buslake.neutron.kafka.topics import Stream
from buslake.neutron.records import Workspace
from buslake.neutron.runs import Run
from buslake.neutron.settings import CaptureSettings


class Transitions:
    def __init__(self, book: RunBook, stream: Stream, settings: CaptureSettings, since_ns: int) -> None:
        self._book, self._stream, self._since_ns = book, stream, since_ns
        self._mode, self._grace_ns = settings.run_transition, round(settings.grace * 1e9)
        self._marks: dict[tuple[str, int], dict[Partition, int]] = {}
        self.stopped_after: Run | None = None

    def live(self) -> Run | None:
        """Under Stop the first run still to finish; otherwise the newest that has begun."""
        if self._mode == "stop" and (awaited := self.stopped_after or next(iter(self._followed()), None)):
            return awaited
        now, runs = time.time_ns(), self._book.runs
        return next((run for run in reversed(runs) if run.start.start_ns <= now), runs[0] if runs else None)

    def workspaces(self) -> dict[str, Workspace]:
        name, now = self._stream.output_name, time.time_ns()
        shown = {name: self.live()}
        if self._mode == "rename":
            ended = [run for run in self._followed() if run.end_ns is not None and run.end_ns <= now]
            shown |= {f"{name}_{run.start.name or run.run_id}": run for run in ended}
        kind = (self._book.instrument, self._stream.listener, self._stream.accumulation)
        return {
            name: Workspace(*kind, run.run_id, run.start.n_periods) if run else Workspace(*kind, None, 1)
            for name, run in shown.items()
        }

    def read_through(self, reader: Reader) -> list[Run]:
        """The unfinished runs whose grace is over, and of which no partition holds more.

        The marks are the partitions' ends as the broker gave them after the grace, so neither a dead
        broker nor a wrong time in a message can end a run early.
        """
        done, awaited = [], self.live() if self._mode == "stop" else None
        for run in self._book.unfinished:
            if run.closed_ns is not None and (deadline := run.closed_ns + self._grace_ns) <= reader.ends_ns:
                marks = self._marks.setdefault((run.run_id, deadline), reader.ends)
                if reader.reached(marks, deadline):
                    done.append(run)
            if run is awaited:
                break
        return done

    def finish(self, runs: list[Run]) -> None:
        """Call it once the data of these runs is committed."""
        awaited = [run for run in self._followed() if run in runs]
        self._book.finish(runs)
        finished = {run.run_id for run in runs}
        self._marks = {key: marks for key, marks in self._marks.items() if key[0] not in finished}
        if self._mode == "stop" and awaited:
            self.stopped_after = awaited[0]

    def _followed(self) -> list[Run]:
        """The unfinished runs, but for one that was over before the stream was joined."""
        return [
            run for run in self._book.unfinished if run.closed_ns is None or run.closed_ns > self._since_ns
        ]
