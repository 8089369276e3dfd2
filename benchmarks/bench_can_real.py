"""Backlogs grown from real logs, against the asammdf pipeline."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks import real_logs
from benchmarks.bench_can import against_asammdf
from benchmarks.harness import Result
from benchmarks.real_logs import J1939, OTHER_FIRMWARES, logged_by_python_can, noisy, saved_by_asammdf

BACKLOGS = [
    ("grown from the real J1939 log", J1939, 2200, noisy, 12),
    ("grown from three other firmwares", OTHER_FIRMWARES, 1300, noisy, 10),
    ("grown from two finalized logs", real_logs.FINALIZED, 1100, noisy, 5),
    ("grown from eight short logs", real_logs.SHORT, 320, noisy, 2),
    ("grown from an MFC (asammdf with heatshrink2)", real_logs.COMPRESSED, 920, noisy, 5),
    ("real logs, sorted and compressed by asammdf", J1939 + OTHER_FIRMWARES, 320, saved_by_asammdf, 5),
    ("real frames, logged by python-can", OTHER_FIRMWARES[:1], 170, logged_by_python_can, 5),
]


def run(work: Path) -> Iterator[Result]:
    for name, models, megabytes, bodies, target in BACKLOGS:
        folder = real_logs.grow(work / "real" / "logs", models, megabytes, bodies)
        yield against_asammdf(f"backlog: {name}", folder, target, is_all_known=False)
        shutil.rmtree(folder.parent)
