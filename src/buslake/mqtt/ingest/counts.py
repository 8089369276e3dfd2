"""What became of the files that an ingest looked at."""

from dataclasses import dataclass, field, fields


@dataclass
class IngestCounts:
    """The counts of one batch or of a whole ingest. The field names are keys of `--json`."""

    loaded: int = 0
    replaced: int = 0
    duplicates: int = 0
    unchanged: int = 0
    forgotten: int = 0
    unfinished: int = 0
    """Files that could not be loaded. The next run takes them again."""
    rejected_files: int = 0
    messages: int = 0
    recovered: int = 0
    rejected_lines: int = 0
    problems: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def add(self, other: "IngestCounts") -> None:
        for name in (item.name for item in fields(IngestCounts)):
            setattr(self, name, getattr(self, name) + getattr(other, name))
