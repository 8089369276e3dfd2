"""Runs from starts and stops, and the span of time that each one owns.

Both are functions of the whole set of messages, so the order in which they were read cannot matter.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from buslake.lake.log.snapshot import Snapshot
from buslake.neutron.records import StartRecord, StopRecord, starts_of, stops_of
from buslake.neutron.tables import LAST_TIME_NS

LONGEST_NOTICE_NS = 30 * 86400 * 10**9
"""A stop time further than this beyond its sending stands for "until further notice"."""


class InstrumentRun(NamedTuple):
    """A run: its start, with the end that all of the instrument's starts and stops give it."""

    run_id: str
    start: StartRecord
    stop_ns: int | None
    end_ns: int | None
    """The stop, or without one the next run's start."""
    closed_ns: int | None
    """When the run had ended and that had been announced. The grace period counts from here."""


def stored_runs(snapshot: Snapshot, instrument: str) -> list[InstrumentRun]:
    return resolve(snapshot.items(starts_of(instrument)), snapshot.items(stops_of(instrument)).values())


def incomplete_runs(snapshot: Snapshot, instrument: str) -> set[str]:
    """The ids of the runs that are not known to be read in full."""
    return {run.run_id for run in stored_runs(snapshot, instrument) if not all(run.start.finished.values())}


def resolve(starts: Mapping[str, StartRecord], stops: Iterable[StopRecord]) -> list[InstrumentRun]:
    """The runs in order of their start."""
    ordered = sorted(starts.items(), key=lambda item: (item[1].start_ns, item[1].sent_ns, item[0]))
    matched = _match([start for _, start in ordered], stops)
    runs = []
    for index, (run_id, start) in enumerate(ordered):
        stop = _binding_stop(start, matched[index])
        if stop:
            end = max(stop.stop_ns, start.start_ns)
            runs.append(InstrumentRun(run_id, start, end, end, max(end, stop.sent_ns)))
        elif index + 1 < len(ordered):
            following = ordered[index + 1][1]
            runs.append(
                InstrumentRun(
                    run_id, start, None, following.start_ns, max(following.start_ns, following.sent_ns)
                )
            )
        else:
            runs.append(InstrumentRun(run_id, start, None, None, None))
    return runs


def windows(
    runs: Sequence[InstrumentRun], with_grace: bool
) -> Iterator[tuple[int, int, InstrumentRun | None]]:
    """Cut all of time into half-open spans, each with its run, if any. Of two runs, the later one wins."""

    def end_of(run: InstrumentRun) -> int:
        end = LAST_TIME_NS if run.end_ns is None else run.end_ns
        if with_grace and run.stop_ns is not None:
            end += run.start.grace_ns
        return min(end, LAST_TIME_NS)

    since = 0
    begun: list[InstrumentRun] = []
    for following in [*runs, None]:
        limit = following.start.start_ns if following else LAST_TIME_NS
        while since < limit:
            while begun and end_of(begun[-1]) <= since:
                begun.pop()
            until = min(end_of(begun[-1]), limit) if begun else limit
            yield since, until, begun[-1] if begun else None
            since = until
        if following:
            begun.append(following)


def _match(starts: Sequence[StartRecord], stops: Iterable[StopRecord]) -> defaultdict[int, list[StopRecord]]:
    """The stops of each start: by job id if both have one, else by name if both have one, else by time."""
    # The indexes of the starts, by job id and name. None in a key stands for any.
    places: defaultdict[tuple[str | None, str | None], list[int]] = defaultdict(list)
    for index, start in enumerate(starts):
        for key in ((start.job_id, None), (None, start.name), (start.job_id, start.name), (None, None)):
            places[key].append(index)
    matched = defaultdict(list)
    for stop in stops:
        if stop.job_id and (stop.job_id, None) in places:
            found = places.get((stop.job_id, stop.name)) or places[stop.job_id, None]
            fallback = found[:1]  # a job that is stopped before it starts
        else:
            job_id = "" if stop.job_id else None
            keys = [(job_id, stop.name), (job_id, "")] if stop.name else [(job_id, None)]
            found = next((places[key] for key in keys if key in places), [])
            fallback = []
        # Of back-to-back runs with one name, a stop at the instant between them belongs to the earlier.
        before = bisect.bisect_left(found, stop.stop_ns, key=lambda index: starts[index].start_ns)
        for index in found[before - 1 : before] or fallback:
            matched[index].append(stop)
    return matched


def _binding_stop(start: StartRecord, stops: list[StopRecord]) -> StopRecord | None:
    """Choose the stop that ends a run, from the start's own stop time and the stops that match it.

    A later stop may always shorten the run, but lengthens it only if it was sent before the run ended.
    """
    planned = [StopRecord(start.name, start.job_id, start.stop_ns, start.sent_ns)] if start.stop_ns else []
    binding = None
    for stop in planned + sorted(stops, key=lambda stop: (stop.sent_ns, -stop.stop_ns)):
        credible = stop.stop_ns - max(stop.sent_ns, start.start_ns) < LONGEST_NOTICE_NS
        if credible and (binding is None or min(stop.stop_ns, stop.sent_ns) < binding.stop_ns):
            binding = stop
    return binding
