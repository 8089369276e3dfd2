"""The backlog command against asammdf and pyarrow, both on every core, and its memory."""

import json
import shutil
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from benchmarks import can_data
from benchmarks.can_data import write_backlog
from benchmarks.harness import BUSLAKE, Result, Timing, timed

_serial = count()


def backlog(folder: Path, *flags: object, runs: int = 3, is_all_known: bool = True) -> Timing:
    """The median of several runs, each into a new lake."""
    for path in folder.rglob("*.MF?"):  # both sides read from the page cache
        path.read_bytes()
    lakes = [folder.parent / f"lake-{next(_serial)}" for _ in range(runs)]
    timings = [timed(*BUSLAKE, "backlog", folder, lake, "--json", *flags) for lake in lakes]
    counts = json.loads(timings[0].output)["counts"]
    if (counts["unknown"] and is_all_known) or not counts["rows"]:
        raise RuntimeError(f"the DBC of {folder} must cover every frame")
    return sorted(timings, key=lambda timing: timing.seconds)[runs // 2]


def against_asammdf(name: str, folder: Path, target: float, is_all_known: bool = True) -> Result:
    ours = backlog(folder, is_all_known=is_all_known)
    theirs = timed(
        sys.executable,
        Path(__file__).with_name("can_baseline.py"),
        folder,
        folder.parent / f"out-{next(_serial)}",
    )
    if not int(theirs.output):
        raise RuntimeError(f"asammdf decoded nothing of {folder}")
    megabytes = sum(path.stat().st_size for path in folder.rglob("*.MF?")) / 1e6
    detail = (
        f"{megabytes:,.0f} MB: {ours.seconds:.1f} s against {theirs.seconds:.1f} s, in {ours.peak_mb:.0f} MB"
    )
    rows = json.loads(ours.output)["counts"]["rows"]
    detail += f"; {rows / 1e6:.1f} against {int(theirs.output) / 1e6:.1f} M rows"
    return Result(name, theirs.seconds / ours.seconds, "x", "at least", target, detail)


def run(work: Path) -> Iterator[Result]:
    truck = can_data.truck()
    one = write_backlog(work / "one", truck, 90, count=1)
    cold = timed(*BUSLAKE, "backlog", one, work / "cold", env={"NUMBA_CACHE_DIR": str(work / "kernels")})
    yield Result("backlog: first run ever, which compiles the kernels", cold.seconds, "s")
    backlog(one, runs=1)
    yield Result("backlog: one 3 MB log", backlog(one).seconds, "s")

    plain = write_backlog(work / "plain", truck, 265, megabytes=1000)
    yield against_asammdf("backlog, generated: J1939", plain, 10)

    tenth = backlog(write_backlog(work / "tenth", truck, 265, megabytes=420), "--workers", 2, runs=1)
    sizes = {
        "config": {"batch_size": {"min": 10**6, "max": 10**6}},
        "files": [d.name for d in plain.glob("BE*")],
    }
    (work / "one-batch.json").write_text(json.dumps(sizes))
    whole = backlog(plain, "--workers", 2, "--backlog", work / "one-batch.json", runs=1)
    yield Result(
        "backlog: memory with two workers, 1 GB",
        whole.peak_mb,
        "MB",
        "under",
        1000,
        "no limit on batch size",
    )
    twice = write_backlog(work / "twice", truck, 265, megabytes=4200)
    larger = backlog(twice, "--workers", 2, runs=1)
    detail = f"{tenth.peak_mb:.0f} MB for 0.42 GB, {larger.peak_mb:.0f} MB for 4.2 GB"
    yield Result(
        "backlog: memory at ten times the input", larger.peak_mb / tenth.peak_mb, "x", "under", 1.25, detail
    )
    shutil.rmtree(twice)

    without = backlog(plain)
    can_data.write_rules(plain, Path(json.loads(without.output)["lake"]))
    derived = backlog(plain)
    detail = f"{derived.seconds:.1f} s against {without.seconds:.1f} s, {derived.peak_mb:.0f} MB, "
    detail += str(json.loads(derived.output)["derived"])
    yield Result(
        "backlog: five events, two custom messages",
        100 * (derived.seconds / without.seconds - 1),
        "% more",
        "under",
        50,
        detail,
    )

    large = backlog(write_backlog(work / "large", truck, 15_000, count=1), runs=1)
    yield Result(
        "backlog: memory for one 500 MB log", large.peak_mb, "MB", "under", 2000, f"{large.seconds:.1f} s"
    )

    tiny = write_backlog(work / "tiny", truck, 0.2, count=10_000)
    first, second = (timed(*BUSLAKE, "backlog", tiny, work / "tiny-lake") for _ in range(2))
    yield Result(
        "backlog: 10,000 unchanged logs",
        second.seconds,
        "s",
        "under",
        3,
        f"the first run took {first.seconds:.1f} s",
    )
