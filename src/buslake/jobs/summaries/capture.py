"""The summary of a capture."""

from dataclasses import dataclass

from buslake.jobs.summaries.base import Summary, counted, titled
from buslake.neutron import tables
from buslake.neutron.capture.endings import Ending
from buslake.neutron.capture.loop import Capture


@dataclass
class CaptureSummary(Summary):
    instrument: str
    ending: str
    cut_short: bool
    resumed: bool
    seconds: float
    messages: int
    events: int
    logs: int
    chopper_times: int
    histograms: int
    kept_raw: dict[str, int]
    tombstones: int
    rejected: int
    first_rejects: list[str]
    gaps: list[str]
    runs: list[str]
    files_merged: int
    notices: list[str]

    @property
    def failed(self) -> bool:
        return bool(self.rejected or self.gaps or self.cut_short)

    def lines(self) -> list[str]:
        faults = []
        if self.rejected:
            faults.append(f"{self.rejected:,} rejected")
        if self.gaps:
            faults.append(counted(len(self.gaps), "gap"))
        read = f"{counted(self.events, 'event')} in {counted(self.messages, 'message')}"
        lines = [f"{self.instrument}: {', '.join([read, *faults])}; {self.ending}"]
        others = {"log value": self.logs, "chopper time": self.chopper_times, "histogram": self.histograms}
        others["tombstone"] = self.tombstones
        if any(others.values()):
            lines.append("Also " + ", ".join(counted(n, noun) for noun, n in others.items() if n))
        kept_raw = [f"{count:,} of schema {name}" for name, count in self.kept_raw.items()]
        return [
            *lines,
            *titled("Runs:", self.runs),
            *titled("Kept in neutron.raw_messages:", kept_raw),
            *titled("The first in meta.rejects:", self.first_rejects),
            *titled("In neutron.gaps:", self.gaps),
            *titled("Notices:", self.notices),
        ]


def summarise(capture: Capture, seconds: float) -> CaptureSummary:
    outcome = capture.outcome
    ending = outcome.ending or Ending("")
    rows = outcome.counts.rows
    starts = [run.start for run in outcome.runs.values()]
    notices = capture.stream.notices + [
        f"run {s.title}: {s.geometry_note}" for s in starts if s.geometry_note
    ]
    if outcome.rows_restored:
        notices.insert(0, f"{counted(outcome.rows_restored, 'row')} that the lake had lost were restored")
    if outcome.resumed and outcome.messages_filled:
        notices.insert(0, f"filled in {counted(outcome.messages_filled, 'earlier message')}, and resumed")
    elif outcome.resumed and "start_from" in capture.settings.model_fields_set:
        notices.insert(0, "this stream was captured before, so it resumed from its last commit")
    return CaptureSummary(
        instrument=capture.stream.instrument,
        ending=ending.reason,
        cut_short=ending.failed,
        resumed=outcome.resumed,
        seconds=round(seconds, 3),
        messages=outcome.counts.messages,
        events=rows[tables.EVENTS.name],
        logs=rows[tables.LOGS.name],
        chopper_times=rows[tables.CHOPPERS.name],
        histograms=rows[tables.HISTOGRAM_MESSAGES.name],
        kept_raw=dict(sorted(outcome.counts.raw.items())),
        tombstones=outcome.counts.tombstones,
        rejected=outcome.counts.rejected,
        first_rejects=[
            f"{r.topic} partition {r.partition} offset {r.offset}: {r.reason}" for r in outcome.first_rejects
        ],
        gaps=[str(gap) for gap in outcome.gaps],
        runs=[start.title for start in starts],
        files_merged=outcome.files_merged,
        notices=[*notices, *capture.notices(), *outcome.damage],
    )
