"""The summaries of the jobs that look after a lake."""

from dataclasses import dataclass, field

from buslake.jobs.summaries.base import Summary, counted, failure_lines, first_few


@dataclass
class MapSummary(Summary):
    tables: int
    adopted_files: int
    rejects: list[str]

    @property
    def failed(self) -> bool:
        return bool(self.rejects)

    def lines(self) -> list[str]:
        adopted = f", after taking over {counted(self.adopted_files, 'file')}" if self.adopted_files else ""
        rejects = f"; {len(self.rejects):,} could not be read:" if self.rejects else "."
        return [
            f"Mapped {counted(self.tables, 'table')} in buslake.duckdb{adopted}{rejects}",
            *first_few(self.rejects),
        ]


@dataclass
class CompactSummary(Summary):
    files_merged: int = 0
    files_written: int = 0
    leftovers_deleted: int = 0
    failures: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.failures)

    def lines(self) -> list[str]:
        head = f"Merged {counted(self.files_merged, 'small file')} into {self.files_written:,}"
        head += f"; deleted {counted(self.leftovers_deleted, 'leftover')}" if self.leftovers_deleted else ""
        return [head + ("; some tables failed." if self.failures else "."), *failure_lines(self.failures)]


@dataclass
class VerifySummary(Summary):
    files_checked: int
    missing: list[str]
    altered: list[str]
    stray: list[str]

    @property
    def failed(self) -> bool:
        return bool(self.missing or self.altered or self.stray)

    def lines(self) -> list[str]:
        found = {"missing": self.missing, "altered": self.altered, "stray": self.stray}
        verdict = (
            ", ".join(f"{len(keys):,} {kind}" for kind, keys in found.items() if keys)
            or "all are as committed"
        )
        details = [f"{kind}: {key}" for kind, keys in found.items() for key in keys]
        return [f"Checked {counted(self.files_checked, 'file')}: {verdict}.", *first_few(details, 50)]


@dataclass
class StatusSummary(Summary):
    lake: str
    commits: int
    sources: dict[str, dict[str, int]]
    """By kind, the number of inputs in each status."""
    tables: dict[str, dict[str, int]]
    """By folder: files, rows and bytes."""
    last_runs: dict[str, str]
    """By job, the UTC time of its latest commit."""
    rejects: int

    @property
    def failed(self) -> bool:
        return False

    def lines(self) -> list[str]:
        def size(counts: dict[str, int]) -> str:
            rows, files = counted(counts["rows"], "row"), counted(counts["files"], "file")
            return f"{rows} in {files}, {counts['bytes'] / 1e6:,.1f} MB"

        total = {
            name: sum(table[name] for table in self.tables.values()) for name in ("files", "rows", "bytes")
        }
        largest = sorted(self.tables, key=lambda name: -self.tables[name]["bytes"])
        return [
            f"{self.lake}: {counted(len(self.tables), 'table')}, {size(total)}, {counted(self.commits, 'commit')}",
            "Sources:",
            *(
                f"  {kind}: " + ", ".join(f"{n:,} {s}" for s, n in found.items())
                for kind, found in self.sources.items()
            ),
            "Tables, largest first:",
            *first_few([f"{name}: {size(self.tables[name])}" for name in largest]),
            "Last runs that changed the lake (UTC):",
            *(f"  {job}: {time.replace('T', ' ')}" for job, time in self.last_runs.items()),
            f"Rejects: {self.rejects:,}" + (" (see meta.rejects)" if self.rejects else ""),
        ]
