"""The summary of an ingest."""

from dataclasses import dataclass

from buslake.jobs.summaries.base import Summary, counted, failure_lines, titled
from buslake.mqtt.ingest.counts import IngestCounts


@dataclass
class IngestSummary(IngestCounts, Summary):
    unchanged_rejects: int = 0

    @property
    def failed(self) -> bool:
        return bool(self.problems or self.failures)

    def lines(self) -> list[str]:
        others = [
            (self.replaced, "replaced"),
            (self.unchanged, "unchanged"),
            (self.duplicates, "already held under another path"),
            (self.forgotten, "forgotten"),
            (self.rejected_files, "set aside"),
            (self.unfinished, "left for the next run"),
        ]
        first = f"Loaded {counted(self.messages, 'message')} from {counted(self.loaded, 'file')}"
        first += "".join(f"; {counted(number, 'file')} {what}" for number, what in others if number)
        if self.rejected_lines:
            first += f"; {counted(self.rejected_lines, 'line')} set aside"
        lines = [first + "."]
        if self.recovered:
            lines.append(f"Recovered data from error.data in {counted(self.recovered, 'message')}.")
        if self.unchanged_rejects:
            lines.append(f"Still in meta.rejects: all or part of {counted(self.unchanged_rejects, 'file')}.")
        return [
            *lines,
            *titled("Set aside (see meta.rejects):", self.problems),
            *failure_lines(self.failures),
            *titled("Notices:", self.notices),
        ]
