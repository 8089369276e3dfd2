"""Backlogs grown from real logs, against the asammdf pipeline."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import real_logs
from benchmarks.bench_can import against_asammdf
from benchmarks.harness import Result


def run(work: Path) -> Iterator[Result]:
    for name, models, megabytes, target in (
        ("the real J1939 log", real_logs.J1939, 2200, 12),
        ("three other firmwares", real_logs.OTHER_FIRMWARES, 1300, 10),
    ):
        folder = real_logs.grow(work / str(megabytes), models, megabytes)
        yield against_asammdf(f"backlog: grown from {name}", folder, target, is_all_known=False)
