"""Backlogs of other kinds than plain J1939, against the same asammdf pipeline."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from asammdf import MDF

from benchmarks import can_data
from benchmarks.bench_can import against_asammdf
from benchmarks.can_data import write_backlog
from benchmarks.harness import Result


def _finalize(path: Path) -> None:
    """Save a log as other tools do: sorted and compressed."""
    with MDF(path, process_bus_logging=False) as mdf:
        saved = mdf.save(path.with_suffix(".mf4"), compression=2)
    with saved.open("r+b") as file:
        file.seek(16)
        file.write(b"other   ")
    saved.replace(path)


def run(work: Path) -> Iterator[Result]:
    truck = can_data.truck()
    isotp = write_backlog(work / "isotp", can_data.wide(isotp=True), 265, megabytes=1000)
    yield against_asammdf("backlog: ISO-TP (asammdf does not reassemble)", isotp, 5)
    yield against_asammdf(
        "backlog: multiplexed", write_backlog(work / "mux", can_data.multiplexed(), 265, megabytes=2100), 5
    )
    compressed = write_backlog(work / "mfc", truck, 265, megabytes=600)
    sorted_logs = write_backlog(work / "sorted", truck, 150, megabytes=300, generation="B")
    with ProcessPoolExecutor() as pool:
        list(pool.map(can_data.compress, list(compressed.rglob("*.MF4"))))
        list(pool.map(_finalize, list(sorted_logs.rglob("*.MF4"))))
    yield against_asammdf("backlog: MFC (asammdf with heatshrink2)", compressed, 5)
    yield against_asammdf("backlog: other writers' compressed files", sorted_logs, 2)
    yield against_asammdf(
        "backlog: CAN FD", write_backlog(work / "fd", can_data.wide(isotp=False), 500, megabytes=500), 2
    )
    yield against_asammdf(
        "backlog: older firmware", write_backlog(work / "old", truck, 150, megabytes=500, generation="B"), 2
    )
    many = can_data.truck(((100, 100), (1000, 1900)))
    yield against_asammdf("backlog: 2,000 messages", write_backlog(work / "many", many, 150, count=16), 2)
    yield against_asammdf("backlog: 400 tiny logs", write_backlog(work / "tiny", truck, 0.2, count=400), 2)
