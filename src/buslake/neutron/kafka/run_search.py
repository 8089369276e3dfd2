"""Which messages of a run topic are this instrument's, and which run was in progress at some time."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from buslake.neutron.kafka.cluster import (
    KafkaCluster,
    Offsets,
    Partition,
    offset_of,
    partition_of,
    partitions_of,
)
from buslake.neutron.kafka.payloads import decoded
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import StartRecord, StopRecord, StreamLayout
from buslake.neutron.runs import LONGEST_OPEN_NS, resolve, run_at
from buslake.neutron.schemas.batch import sent_ns
from buslake.neutron.schemas.run_control import RunCommand, RunStart


class RunFilter:
    """Tells an instrument's run starts and stops from those of others that share its run topic.

    Some producers give an instrument another name than its topics have. So on a topic that is named after
    the instrument every start counts, until one is seen that names the instrument too.
    """

    def __init__(self, stream: InstrumentStream) -> None:
        self._names = plain_names([stream.instrument, *stream.aliases])
        self._takes_all = all(_plain(topic).startswith(tuple(self._names)) for topic in stream.topics["run"])
        self._is_ours: dict[tuple[str, str], bool] = {}
        """By job id, and by run name."""
        self.ignored: Counter[str] = Counter()
        """The starts that `own` has left out, by their instrument."""

    def learn(self, starts: Iterable[StartRecord], are_stored: bool = False) -> None:
        """A run that is stored needs its stop, whichever instrument it names."""
        starts = list(starts)
        if any(self.is_named_in(start) for start in starts):
            self._takes_all = False
        for start in starts:
            for key in ((start.job_id, ""), ("", start.name)):
                self._is_ours[key] = are_stored or self._is_ours.get(key, False) or self.has_start(start)

    def is_named_in(self, start: StartRecord) -> bool:
        return _plain(start.instrument_name) in self._names

    def has_start(self, start: StartRecord) -> bool:
        return self._takes_all or not start.instrument_name.strip() or self.is_named_in(start)

    def has_stop(self, stop: StopRecord) -> bool:
        """A stop names no instrument, so it is known by the start of its job."""
        key = (stop.job_id, "" if stop.job_id else stop.name)
        return not any(key) or self._is_ours.get(key, True)

    def own(self, commands: Sequence[RunCommand]) -> list[RunCommand]:
        starts = [command.start for command in commands if isinstance(command, RunStart)]
        self.learn(starts)
        self.ignored.update(start.instrument_name for start in starts if not self.has_start(start))
        return [
            command
            for command in commands
            if (self.has_start(command.start) if isinstance(command, RunStart) else self.has_stop(command))
        ]


def plain_names(names: Iterable[str]) -> set[str]:
    return {_plain(name) for name in names} - {""}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass
class FoundRun:
    """What a search of the run topic gave."""

    start: StartRecord | None
    offsets: Offsets
    """They skip the messages of all earlier runs."""
    layouts: list[StreamLayout] = field(default_factory=list)
    """Those of this run and of the later ones."""
    other_instruments: list[str] = field(default_factory=list)


def find_run(cluster: KafkaCluster, stream: InstrumentStream, ours: RunFilter, at_ns: int) -> FoundRun:
    """The run in progress at a time, else the last before it, else the first after it.

    One start can take megabytes, so the partitions are read backwards in growing steps, to a day before that run.
    """
    partitions = partitions_of(cluster.topics(stream.topics["run"]))
    lows, ends = cluster.beginnings(partitions), cluster.ends(partitions)
    unsearched = {key: range(lows[key], ends[key]) for key in partitions}
    reached_ns: dict[Partition, int] = {}
    starts: dict[str, StartRecord] = {}
    stops: list[StopRecord] = []
    layouts: dict[str | None, StreamLayout] = {}
    places: list[tuple[StartRecord | StopRecord, Partition, int]] = []
    start, horizon_ns, step = None, 0, 8 if at_ns else max(ends.values(), default=0)
    while ranges := {
        key: span[-step:]
        for key, span in unsearched.items()
        if span and reached_ns.get(key, horizon_ns) >= horizon_ns
    }:
        for messages in cluster.scan(ranges):
            for message in messages:
                key, sent = partition_of(message), sent_ns(message)
                reached_ns[key] = min(reached_ns.get(key, sent), sent)
            for message in (m for m in messages if (m.value() or b"")[4:8] in (b"pl72", b"6s4t")):
                for command in decoded([message]).commands:
                    if isinstance(command, RunStart):
                        starts[command.run_id] = command.start
                        layouts[command.start.layout_id] = command.layout
                    else:
                        stops.append(command)
                    record = command.start if isinstance(command, RunStart) else command
                    places.append((record, partition_of(message), offset_of(message)))
        unsearched |= {key: unsearched[key][:-step] for key in ranges}
        step *= 4
        ours.learn(sorted(starts.values(), key=lambda start: start.sent_ns))
        own_starts = {run_id: start for run_id, start in starts.items() if ours.has_start(start)}
        run = run_at(resolve(own_starts, filter(ours.has_stop, stops)), at_ns)
        start = run.start if run else None
        horizon_ns = 0
        if start and start.start_ns <= at_ns and (ours.is_named_in(start) or not start.instrument_name):
            horizon_ns = min(start.start_ns, start.sent_ns) - LONGEST_OPEN_NS
    found = FoundRun(start, dict(ends))
    found.other_instruments = sorted({s.instrument_name for s in starts.values() if not ours.has_start(s)})
    if start is None:
        return found
    for record, key, offset in places:
        if isinstance(record, StopRecord):
            is_needed = record.stop_ns > start.start_ns and ours.has_stop(record)
        elif is_needed := record.start_ns >= start.start_ns and ours.has_start(record):
            found.layouts.append(layouts[record.layout_id])
        if is_needed:
            found.offsets[key] = min(found.offsets[key], offset)
    return found
