"""Generated backlogs of other kinds than plain J1939, against the same asammdf pipeline."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import can_data
from benchmarks.bench_can import against_asammdf
from benchmarks.can_data import write_backlog
from benchmarks.harness import Result


def run(work: Path) -> Iterator[Result]:
    truck = can_data.truck()
    isotp = write_backlog(work / "isotp", can_data.wide(isotp=True), 265, megabytes=500)
    yield against_asammdf("backlog, generated: ISO-TP (asammdf does not reassemble)", isotp, 5)
    yield against_asammdf(
        "backlog, generated: multiplexed",
        write_backlog(work / "mux", can_data.multiplexed(), 265, megabytes=500),
        5,
    )
    yield against_asammdf(
        "backlog, generated: CAN FD",
        write_backlog(work / "fd", can_data.wide(isotp=False), 500, megabytes=500),
        2,
    )
    many = can_data.truck(((100, 100), (1000, 1900)))
    yield against_asammdf(
        "backlog, generated: 2,000 messages", write_backlog(work / "many", many, 150, count=16), 5
    )
    yield against_asammdf(
        "backlog, generated: 400 tiny logs", write_backlog(work / "tiny", truck, 0.2, count=400), 2
    )
