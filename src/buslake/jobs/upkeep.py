"""Looking after a lake: mapping it, compacting it, verifying it and reporting on it."""

from collections import Counter
from dataclasses import dataclass, field

from buslake.can.vendor.adoption import adopt
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.errors import SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner, explain
from buslake.jobs.summary import Summary, counted, first_few
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, LAST_COMMITS, REJECTS, SOURCES, files_of, sources_of
from buslake.lake.upkeep import compaction, verification
from buslake.settings import LakeSettings, PoolSettings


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


def map_lake(settings: LakeSettings, runner: Runner) -> MapSummary:
    lake = Lake.shared(settings.lake)
    adoption = runner.call(adopt, lake)
    if not lake.log.head().number:
        raise SettingsError(
            f"{settings.lake} is not a lake, and holds no Parquet files in the vendor's layout"
        )
    runner.call(refresh_dashboard_tables, lake)
    return MapSummary(runner.call(refresh_mapping, lake, rebuild=True), *adoption)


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
        return [head + ("; some tables failed:" if self.failures else "."), *first_few(self.failures)]


def compact(settings: PoolSettings, runner: Runner) -> CompactSummary:
    lake, summary = Lake.existing(settings.lake), CompactSummary()
    units = runner.call(compaction.plan_compaction, lake)
    for done, (unit, outcome) in enumerate(runner.map(compaction.merge_tables, units, settings.pool_size), 1):
        # One damaged file must not keep the other tables of its unit from being merged.
        alone = [compaction.Merge(lake, [table]) for table in unit.tables]
        retried = isinstance(outcome, Exception) and len(alone) > 1
        for part, result in runner.map(compaction.merge_tables, alone, 1) if retried else [(unit, outcome)]:
            if isinstance(result, Exception):
                summary.failures.append(f"{part.tables[0]}: {explain(result)}")
            else:
                summary.files_merged += result.before
                summary.files_written += result.after
        runner.progress(done, len(units), f"{counted(summary.files_merged, 'file')} merged")
    runner.call(refresh_mapping, lake)
    summary.leftovers_deleted = runner.call(compaction.tidy, lake)
    return summary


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


def verify(settings: LakeSettings, runner: Runner) -> VerifySummary:
    return VerifySummary(*runner.call(verification.verify, Lake.existing(settings.lake)))


@dataclass
class Status(Summary):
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


def status(settings: LakeSettings, runner: Runner) -> Status:
    lake = Lake.existing(settings.lake)
    snapshot = lake.log.head()
    sources = {
        kind: dict(Counter(str(source.status) for source in snapshot.items(sources_of(kind)).values()))
        for kind in snapshot.names(SOURCES)
    }
    tables = {}
    for table in snapshot.names(FILES):
        files = snapshot.items(files_of(table)).values()
        tables[table] = {
            "files": len(files),
            "rows": sum(f.rows for f in files),
            "bytes": sum(f.size for f in files),
        }
    rejects = tables.pop(REJECTS, {}).get("rows", 0)
    runs = {job: run.time for job, run in snapshot.items(LAST_COMMITS).items()}
    return Status(lake.store.root, snapshot.number, sources, tables, runs, rejects)
