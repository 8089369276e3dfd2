"""Signs of trouble in the pulses that a capture has stored: message ids out of step, and events in no run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from buslake.neutron.runs import InstrumentRun
from buslake.neutron.schemas.flatbuffer import Integers
from buslake.neutron.tables import LAST_TIME_NS

MOST_RANGES = 10_000
MOST_TIMES = 100_000
MOST_COUNTERS = 1000
PULSES_AT_ONCE = 20_000
"""A look at some pulses costs about as much as a look at many, so they wait for one another."""

_COLUMNS = ["message_id", "kafka_partition", "kafka_offset", "events", "pulse_time", "topic", "source"]

_Key = tuple[str, str, str]
"""A topic, a source and a schema."""


@dataclass
class _Counter:
    """The message ids of one producer. Partitions are read in no order, so they are kept as ranges."""

    ranges: Integers = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """The first id, the last id and the earliest pulse time of each."""
    messages: int = 0
    edges: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    """By partition: the lowest offset, its id, and the highest id."""

    def add(self, other: "_Counter") -> None:
        self.messages += other.messages
        for partition, theirs in other.edges.items():
            ours = self.edges.get(partition, theirs)
            self.edges[partition] = *min(ours, theirs)[:2], max(ours[2], theirs[2])
        ranges = np.concatenate([self.ranges, other.ranges])
        ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
        reach = np.maximum.accumulate(ranges[:, 1])
        begins = np.flatnonzero(np.r_[True, ranges[1:, 0] - 1 > reach[:-1]])
        earliest = np.minimum.reduceat(ranges[:, 2], begins)
        ranges = np.column_stack([ranges[begins, 0], reach[np.r_[begins[1:] - 1, -1]], earliest])
        self.messages -= _size(ranges[:-MOST_RANGES])
        self.ranges = ranges[-MOST_RANGES:]

    def faults(self, is_at_ends: bool) -> tuple[int, int]:
        """How many ids are skipped and repeated. Ids with no neighbours are times or constants, and have no faults.

        Where reading began or ended within the partitions, another of them may hold what is missing.
        Nothing is missing below the first id either, or above ids whose pulses came later than those beyond the
        hole: the producer has begun to count again.
        """
        if _size(self.ranges) == len(self.ranges):
            return 0, 0
        lowest = min(first for _, first, _ in self.edges.values())
        since = max((first for offset, first, _ in self.edges.values() if offset), default=lowest)
        until = 2**63 - 1 if is_at_ends else min(high for _, _, high in self.edges.values())
        in_order = np.diff(self.ranges[:, 2]) >= 0
        holes = zip(
            self.ranges[:-1, 1][in_order].tolist(), self.ranges[1:, 0][in_order].tolist(), strict=True
        )
        skipped = sum(after - before - 1 for before, after in holes if since <= before and after <= until)
        return skipped, self.messages - _size(self.ranges)


def _size(ranges: Integers) -> int:
    return int((ranges[:, 1] - ranges[:, 0] + 1).sum())


class PulseChecks:
    """Gathers what the checks need from rows of `pulse_messages`, in bounded memory."""

    def __init__(self) -> None:
        self._counters: defaultdict[_Key, _Counter] = defaultdict(_Counter)
        self._times: Integers = np.zeros(0, np.int64)
        self._has_event_in_run = False
        self._earlier_notices: list[str] = []
        self._waiting: defaultdict[str, list[pa.Table]] = defaultdict(list)
        """By schema."""
        self._rows_waiting = 0

    def take(self, pulses: pa.Table) -> None:
        self._waiting[pulses["schema_id"][0].as_py()].append(pulses.select(_COLUMNS))
        self._rows_waiting += pulses.num_rows
        if self._rows_waiting >= PULSES_AT_ONCE:
            self._look_at_waiting()

    def _look_at_waiting(self) -> None:
        for schema_id, parts in self._waiting.items():
            self._look_at(pa.concat_tables(parts).combine_chunks(), schema_id)
        self._waiting.clear()
        self._rows_waiting = 0

    def _look_at(self, pulses: pa.Table, schema_id: str) -> None:
        columns = ("message_id", "kafka_partition", "kafka_offset", "events")
        ids, partitions, offsets, events = (pulses[name].chunk(0).to_numpy() for name in columns)
        times = np.asarray(pulses["pulse_time"].cast(pa.int64()))
        self._add_times(np.unique(times[events > 0]))
        topics, sources = (pulses[name].chunk(0) for name in ("topic", "source"))
        names = topics.dictionary.to_pylist(), sources.dictionary.to_pylist()
        shape = (len(names[0]), len(names[1]), int(partitions.max()) + 1)
        groups = np.ravel_multi_index(
            (topics.indices.to_numpy(), sources.indices.to_numpy(), partitions), shape
        )
        is_first_pulse = np.r_[True, (np.diff(offsets) != 0) | (np.diff(groups) != 0)]
        for group in np.unique(groups)[:MOST_COUNTERS].tolist():
            rows = np.flatnonzero(is_first_pulse & (groups == group))
            topic, source, partition = map(int, np.unravel_index(group, shape))
            first = rows[offsets[rows].argmin()]
            edges = {partition: (int(offsets[first]), int(ids[first]), int(ids[rows].max()))}
            counter = _Counter(np.column_stack([ids[rows], ids[rows], times[rows]]), len(rows), edges)
            self._add_counter((names[0][topic], names[1][source], schema_id), counter)

    def add(self, other: "PulseChecks") -> None:
        other._look_at_waiting()
        for key, counter in other._counters.items():
            self._add_counter(key, counter)
        self._add_times(other._times)

    def _add_counter(self, key: _Key, counter: _Counter) -> None:
        if key in self._counters or len(self._counters) < MOST_COUNTERS:
            self._counters[key].add(counter)

    def _add_times(self, times: Integers) -> None:
        if not self._has_event_in_run:
            self._times = np.concatenate([self._times, times])
            self._times = self._times[:: 2 if len(self._times) > MOST_TIMES else 1]

    def compare_with(self, runs: Sequence[InstrumentRun]) -> None:
        """Note whether an event falls in one of some runs."""
        if not self._has_event_in_run:
            times = np.sort(self._times)
            spans = np.array([(run.start.start_ns, run.end_ns or LAST_TIME_NS) for run in runs], np.int64)
            self._has_event_in_run = bool(np.diff(np.searchsorted(times, spans.reshape(-1, 2))).any())

    def end_stretch(self) -> None:
        """What is read next does not follow on what was read so far, so their ids are not compared."""
        self._earlier_notices += self._id_notices(is_at_ends=False)
        self._counters.clear()

    def notices(self, is_at_ends: bool) -> Iterator[str]:
        if len(self._times) and not self._has_event_in_run:
            first, last = (
                np.datetime64(int(at) // 10**9, "s") for at in (self._times.min(), self._times.max())
            )
            yield (
                f"no event falls in any run, so their run_name is NULL: their pulse times are {first} to {last}. "
                "Compare those with neutron.runs"
            )
        yield from self._earlier_notices
        yield from self._id_notices(is_at_ends)

    def _id_notices(self, is_at_ends: bool) -> Iterator[str]:
        for topic in sorted({topic for topic, _, _ in self._counters}):
            # A producer may count each schema, each source or all its messages. The best fit is taken.
            fits = (list(self._faults(topic, depth, is_at_ends)) for depth in (3, 2, 1))
            for source, skipped, repeated in min(fits, key=lambda fit: sum(s + r for _, s, r in fit)):
                place = f"{topic}, source {source}" if source else topic
                if skipped:
                    yield f"{place}: {skipped:,} of its message ids were skipped, so messages are missing"
                if repeated:
                    yield (
                        f"{place}: {repeated:,} of its message ids were repeated; the producer sent messages twice "
                        "or was restarted, and all are stored"
                    )

    def _faults(self, topic: str, depth: int, is_at_ends: bool) -> Iterable[tuple[str, int, int]]:
        joined: defaultdict[tuple[str, ...], _Counter] = defaultdict(_Counter)
        for key, counter in sorted(self._counters.items()):
            if key[0] == topic:
                joined[key[1:depth]].add(counter)
        return (("".join(key[:1]), *counter.faults(is_at_ends)) for key, counter in joined.items())
