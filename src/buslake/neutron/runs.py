"""Runs from starts and stops, and the span of time that each one owns.

Both are functions of the whole set of messages, so the order in which they were read cannot matter.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from buslake.lake.log.records import FILES, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.neutron.records import (
    STREAM_STATES,
    ListenerKind,
    StartRecord,
    StopRecord,
    lost_updates_of,
    starts_of,
    stops_of,
    stream_key_of,
    unread_of,
)
from buslake.neutron.tables import GAPS, LAST_TIME_NS

LONGEST_NOTICE_NS = 30 * 86400 * 10**9
"""A stop time further than this beyond its sending stands for "until further notice"."""
LONGEST_OPEN_NS = 86400 * 10**9
"""A run with no stop goes on after the short jobs that begin within this time. A later one shows its stop lost."""


class InstrumentRun(NamedTuple):
    """A run: its start, with the end that all of the instrument's starts and stops give it."""

    run_id: str
    start: StartRecord
    stop_ns: int | None
    end_ns: int | None
    """The stop, or without one the start of the run that takes its place."""
    closed_ns: int | None
    """When the run had ended and that had been announced. The grace period counts from here."""


def stored_runs(snapshot: Snapshot, instrument: str) -> list[InstrumentRun]:
    return resolve(snapshot.items(starts_of(instrument)), snapshot.items(stops_of(instrument)).values())


def incomplete_runs(snapshot: Snapshot, instrument: str) -> set[str]:
    """The ids of the runs that are not known to be read in full."""
    unread = {listener: set(_unread_times(snapshot, key)) for listener, key in _streams(instrument).items()}
    return {
        run.run_id
        for run in stored_runs(snapshot, instrument)
        for listener, is_finished in run.start.finished.items()
        if not is_finished
        or run.end_ns is None
        or any(since < run.end_ns and run.start.start_ns < until for since, until in unread[listener])
    }


def sections_behind(instrument: str) -> list[str]:
    """The names of all the sections that `incomplete_runs` reads."""
    of_streams = [
        of(key).name for key in _streams(instrument).values() for of in (unread_of, lost_updates_of)
    ]
    of_runs = [starts_of(instrument).name, stops_of(instrument).name]
    return [STREAM_STATES.name, FILES + GAPS.folder, *of_runs, *of_streams]


def _streams(instrument: str) -> dict[str, str]:
    return {listener: stream_key_of(instrument, listener) for listener in get_args(ListenerKind)}


def _unread_times(snapshot: Snapshot, stream_key: str) -> Iterator[tuple[int, int]]:
    for spans in snapshot.items(unread_of(stream_key)).values():
        yield from ((span.since_ns, span.until_ns) for span in spans)
    yield from (lost.record.times for lost in snapshot.items(lost_updates_of(stream_key)).values())
    if (state := snapshot.get(STREAM_STATES, stream_key)) and not state.lists_unread:
        gap_files = snapshot.items(files_of(GAPS.folder)).values()
        has_gaps = any(owner == stream_key for file in gap_files for owner, _ in file.parts)
        yield 0, LAST_TIME_NS if has_gaps else state.since_ns


def resolve(starts: Mapping[str, StartRecord], stops: Iterable[StopRecord]) -> list[InstrumentRun]:
    """The runs in order of their start."""
    ordered = sorted(starts.items(), key=lambda item: (item[1].start_ns, item[1].sent_ns, item[0]))
    records = [start for _, start in ordered]
    matched = _match(records, stops)
    binding = [_binding_stop(start, matched[index]) for index, start in enumerate(records)]
    runs = []
    for index, (run_id, start) in enumerate(ordered):
        later = range(index + 1, len(records))
        successors = (records[n] for n in later if not (binding[n] and _lies_within(records[n], start)))
        if stop := binding[index]:
            end = max(stop.stop_ns, start.start_ns)
            runs.append(InstrumentRun(run_id, start, end, end, max(end, stop.sent_ns)))
        elif successor := next(successors, None):
            end = successor.start_ns
            runs.append(InstrumentRun(run_id, start, None, end, max(end, successor.sent_ns)))
        else:
            runs.append(InstrumentRun(run_id, start, None, None, None))
    return runs


def _lies_within(short: StartRecord, open_run: StartRecord) -> bool:
    """Whether a run that has stopped was a job beside an open one. With no job ids, runs come one at a time."""
    are_jobs = bool(short.job_id and open_run.job_id and short.job_id != open_run.job_id)
    return (are_jobs or bool(short.stop_ns)) and short.start_ns - open_run.start_ns < LONGEST_OPEN_NS


def reopened(before: Mapping[str, InstrumentRun], runs: Iterable[InstrumentRun]) -> list[InstrumentRun]:
    """The runs, with those whose end has moved to a later time unfinished again."""

    def reopen(run: InstrumentRun) -> InstrumentRun:
        old = before.get(run.run_id, run)
        if (run.end_ns or LAST_TIME_NS) <= (old.end_ns or LAST_TIME_NS):
            return run
        return run._replace(start=replace(run.start, finished=dict.fromkeys(run.start.finished, False)))

    return [reopen(run) for run in runs]


def run_at(runs: Sequence[InstrumentRun], time_ns: int) -> InstrumentRun | None:
    """The run in progress at a time, else the last to end before it, else the first to come."""
    begun = [run for run in reversed(runs) if run.start.start_ns <= time_ns]
    first = runs[0] if runs else None
    return max(begun, key=lambda run: min(run.end_ns or LAST_TIME_NS, time_ns + 1), default=first)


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
