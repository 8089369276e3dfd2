"""Cost must follow the work, not the lake's age: 100,000 files, 2,000 tables and 10,000 commits."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from benchmarks import can_data
from benchmarks.harness import BUSLAKE, Result, timed
from buslake.can.days import day_folder
from buslake.can.records import INPUTS, all_logs, logs_of
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, files_of

DEVICES, TABLES_EACH, COMMITS, FILES_EACH = 40, 50, 10_000, 10


def age(lake: Lake) -> None:
    """Add a log per commit, through real transactions. Its files are links to those of the first log."""
    first = lake.snapshot()
    tables = [table for table in first.names(FILES) if "/CAN1_" in table][:TABLES_EACH]
    models = {table.partition("/")[2]: next(iter(first.items(files_of(table)).items())) for table in tables}
    (log,), (source,) = all_logs(first, "BE4C0000").values(), first.items(INPUTS).values()
    for number in range(COMMITS):
        device, turn, owner = f"BE4C{number % DEVICES:04X}", number // DEVICES, f"{number:016x}"
        with lake.transaction("backlog") as transaction:
            start, day = turn * FILES_EACH % TABLES_EACH, day_folder(20_000 + turn // 10)
            for message in list(models)[start : start + FILES_EACH]:
                model, file = models[message]
                key = f"{device}/{message}/{day}/{turn:08d}_00000001-{transaction.id}0.parquet"
                Path(lake.store.url(key)).parent.mkdir(parents=True, exist_ok=True)
                os.link(lake.store.url(model), lake.store.url(key))
                transaction.put(
                    files_of(f"{device}/{message}"), key, replace(file, parts=((owner, file.rows),))
                )
            transaction.put(logs_of(device), owner, [replace(log, id=owner, digest=owner)])
            transaction.put(
                INPUTS, f"/archive/{device}/{turn:08d}/00000001.MF4", replace(source, owner=owner)
            )
            transaction.commit()


def run(work: Path) -> Iterator[Result]:
    lake, logs = work / "lake", can_data.logs(can_data.truck()[1], 90)
    folder = can_data.write_backlog(work / "input", can_data.truck(), 90, count=1)
    timed(*BUSLAKE, "backlog", folder, lake)
    age(Lake(str(lake)))
    timed(*BUSLAKE, "backlog", folder, lake)
    yield Result("old lake: map", timed(*BUSLAKE, "map", lake).seconds, "s", "under", 15)
    next(logs)
    key, data = next(logs)
    (folder / key).parent.mkdir(parents=True)
    (folder / key).write_bytes(data)
    landing = timed(*BUSLAKE, "backlog", folder, lake)
    yield Result(
        "old lake: one new 3 MB log, mapped", landing.seconds, "s", "under", 3, landing.output.splitlines()[0]
    )
    query = "select count(*), max(M0S1) from tbl_be4c0001_can1_m0_s00"
    yield Result("old lake: sql on one table", timed(*BUSLAKE, "sql", lake, query).seconds, "s", "under", 1)
    script = "import buslake, sys; print(buslake.connect(sys.argv[1]).sql(sys.argv[2]).fetchall())"
    yield Result(
        "old lake: connect and the same query", timed(sys.executable, "-c", script, lake, query).seconds, "s"
    )
    for command in ("status", "verify"):
        timing = timed(*BUSLAKE, command, lake)
        yield Result(
            f"old lake: {command}",
            timing.seconds,
            "s",
            detail=timing.output.splitlines()[0].removeprefix(str(lake)),
        )
    yield from _repair_and_forget(lake, folder, key)
    yield Result(
        "buslake --help", min(timed(*BUSLAKE, "--help").seconds for _ in range(3)), "s", "under", 0.3
    )


def _repair_and_forget(lake: Path, folder: Path, key: str) -> Iterator[Result]:
    device = key.partition("/")[0]
    max(lake.glob(f"{device}/CAN1_M0_S00/*/*/*/*")).unlink()  # the newest log's
    for name, arguments in (
        ("repair of one lost file", ("repair", lake)),
        ("the run that restores it", ("backlog", folder, lake)),
        ("forget one log", ("forget", lake, "--input", folder / key, "--yes")),
        ("forget one of 40 devices", ("forget", lake, "--device", "BE4C0007", "--yes")),
        ("expiry with nothing to forget", ("forget", lake, "--before", "2001-01-01", "--yes")),
    ):
        timing = timed(*BUSLAKE, *arguments)
        yield Result(f"old lake: {name}", timing.seconds, "s", detail=timing.output.splitlines()[0])
