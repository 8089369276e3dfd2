"""Cost must follow the work: one new log after 400,000, and the rules on a day of 50 million rows."""

import itertools
import json
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from benchmarks import real_logs
from benchmarks.harness import BUSLAKE, Result, timed
from benchmarks.old_fleet import Fleet
from buslake.demo.mf4 import Traffic, write_log
from buslake.lake.log.checkpoints import CHECKPOINT_EVERY_COMMITS
from tests.can import rules

DEVICES, LOGS_EACH = 100, 4000
DAY_ROWS, DAY_LOGS, DEVICE = 50_000_000, 100, "BE4C0000"
_LIST = "import sys; from buslake.storage import open_store; files = list(open_store(sys.argv[1]).walk())"


def run(work: Path) -> Iterator[Result]:
    yield from _long_day(work / "day")
    shutil.rmtree(work / "day")
    yield from _many_inputs(work / "fleet")


def _many_inputs(work: Path) -> Iterator[Result]:
    fleet = Fleet(work, real_logs.J1939[0], DEVICES)
    fleet.age(LOGS_EACH - 2)
    fleet.drip([*fleet.uploaded] * 2)
    command = (*BUSLAKE, "backlog", fleet.folder, fleet.lake.store.root, "--workers", 2)
    timed(*command)
    listing = min(
        (timed(sys.executable, "-c", _LIST, fleet.folder) for _ in range(2)), key=lambda t: t.seconds
    )
    yield Result(
        "400,000 inputs: listing the folder",
        listing.seconds,
        "s",
        detail=f"{listing.peak_mb:.0f} MB; a log has {fleet.tables} tables",
    )

    def beyond_listing(name: str, new_logs: int) -> Iterator[Result]:
        timing = timed(*command)
        if not timing.output.startswith(f"Decoded {new_logs} of 400,"):
            raise RuntimeError(timing.output)
        name = f"  beyond it, {name}"
        detail = f"{timing.cpu_seconds - listing.cpu_seconds:.2f} CPU s"
        yield Result(name, timing.seconds - listing.seconds, "s", "under", 1.5, detail)
        detail = f"{timing.peak_mb:.0f} MB in all"
        yield Result(f"{name}: memory", timing.peak_mb - listing.peak_mb, "MB", "under", 400, detail)

    yield from beyond_listing("nothing new", 0)
    fleet.upload(DEVICE)
    yield from beyond_listing("one new log", 1)
    head = fleet.lake.log.head()
    commits = CHECKPOINT_EVERY_COMMITS - (head.number - head.base.number)
    fleet.drip(itertools.islice(itertools.cycle(fleet.uploaded), commits // 2 - 1))
    timed(*command)  # which commits once for each of those devices
    while (head := fleet.lake.log.head()).number - head.base.number < CHECKPOINT_EVERY_COMMITS - 1:
        with fleet.lake.transaction("backlog") as transaction:
            transaction.commit(even_if_empty=True)
    fleet.upload(DEVICE)
    yield from beyond_listing("one new log and a checkpoint", 1)
    if fleet.lake.log.head().base.number <= head.base.number:
        raise RuntimeError("no checkpoint was written")


def write_day(folder: Path, device: str, rows: int) -> None:
    """One message all day long, generated: a speed that swings with noise, and a distance that rises."""
    count, seconds = rows // DAY_LOGS, 86_400 // DAY_LOGS
    elapsed_us = np.arange(count) * seconds * 10**6 // count
    speed = 50 + 40 * np.sin(elapsed_us / 1e7) + np.random.default_rng(1).integers(0, 4, count)
    words = np.arange(count) // 50 | speed.astype(np.int64) << 32 | 1 << 40
    columns = (np.full(count, value) for value in (1, 3, 8))
    traffic = Traffic(elapsed_us, *columns, words.view(np.uint8).reshape(-1, 8))
    nothing = traffic.take(slice(0))
    body = write_log(traffic, device, 0, 0, 0)[len(write_log(nothing, device, 0, 0, 0)) :]
    midnight = int(datetime(2024, 5, 1, tzinfo=UTC).timestamp())
    (folder / device).mkdir(parents=True)
    (folder / "can1-van.dbc").write_text(rules.DBC)
    for split in range(DAY_LOGS):
        header = write_log(nothing, device, 1, split + 1, midnight + split * seconds)
        (folder / device / f"{split + 1:08d}.MF4").write_bytes(header + body)


def day_rules(*devices: str) -> dict[str, object]:
    fast = rules.event(
        messages_filtered_list=[["CAN1_Odo"]],
        trigger_signals=["Speed"],
        lower_threshold=20,
        upper_threshold=80,
    )
    trips = json.dumps(rules.trip_rules(devices, signal="Speed")).replace("CAN1_Oil", "CAN1_Odo")
    return {
        "events": {"general": {"include_gps_data": False}, "events": [fast]},
        "custom-messages": [
            rules.custom("Moved", "delta_distance", ["CAN1_Odo"]),
            rules.custom("Slow", "resample", ["CAN1_Odo"], "1s"),
        ],
        "aggregations": json.loads(trips),
    }


def _long_day(work: Path) -> Iterator[Result]:
    """The first run decodes the day, with an event rule. The second adds custom messages and one long trip."""
    folder, contents = work / "input", day_rules(DEVICE)
    write_day(folder, DEVICE, DAY_ROWS)
    for title, names in (("an event rule", ["events"]), ("custom messages and trips", list(contents))):
        for name in names:
            (folder / f"{name}.json").write_text(json.dumps(contents[name]))
        timing = timed(*BUSLAKE, "backlog", folder, work / "lake", "--workers", 2)
        (computed,) = [line for line in timing.output.splitlines() if line.startswith("Computed")]
        detail = f"{timing.seconds:.1f} s. {computed}"
        yield Result(f"a day of 50 M rows, {title}", timing.peak_mb, "MB", "under", 1000, detail)
