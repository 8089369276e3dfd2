"""The summary of a trips run."""

from dataclasses import dataclass, field

from buslake.jobs.summaries.base import Summary, counted, failure_lines, titled


@dataclass
class TripSummary(Summary):
    first_day: str
    last_day: str
    devices: int
    trips: int = 0
    """Those that were new or had changed."""
    failures: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.failures)

    def lines(self) -> list[str]:
        head = (
            f"Wrote {counted(self.trips, 'new or changed trip')} of {counted(self.devices, 'device')} "
            f"for {self.first_day} to {self.last_day}"
            + (f"; {len(self.failures)} failed." if self.failures else ".")
        )
        return [head, *failure_lines(self.failures), *titled("Notices:", self.notices)]
