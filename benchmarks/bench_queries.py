"""Typical queries, against DuckDB over the same rows in the vendor's layout of one pyarrow file per log."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pyarrow.parquet as pq

import buslake
from benchmarks import query_baseline, real_logs
from benchmarks.harness import BUSLAKE, ENVIRONMENT, Result, Timing, timed
from benchmarks.query_baseline import DEVICES, FLEET, MESSAGE, ONE
from buslake.lake.lake import Lake
from buslake.lake.log.records import files_of
from buslake.storage import open_store
from tests import servers

DAYS, LOGS_A_DAY, DAYS_A_RUN = 100, 12, 10
_START_S = int(datetime(2026, 5, 1, 6, tzinfo=UTC).timestamp())
QUERIES = {
    "an hour": f"SELECT count(*), max(EngineSpeed) FROM {ONE} "
    "WHERE t >= '2026-05-20 10:00:00' AND t < '2026-05-20 11:00:00'",
    "a day's means": f"SELECT device, hour(t), round(avg(EngineSpeed), 3) FROM {FLEET} "
    "WHERE t >= '2026-05-20' AND t < '2026-05-21' GROUP BY ALL ORDER BY ALL",
    "a fleet's maximum": f"SELECT device, max(EngineSpeed) FROM {FLEET} GROUP BY ALL ORDER BY ALL",
    "a threshold search": f"SELECT device, count(*), min(t) FROM {FLEET} "
    "WHERE EngineSpeed >= {threshold} GROUP BY ALL ORDER BY ALL",
}
_CONNECT = """
import sys, time, buslake.query
started = time.perf_counter()
rows = buslake.connect(sys.argv[1]).execute(sys.argv[2]).fetchall()
print(time.perf_counter() - started, rows)"""


def build_lake(work: Path) -> Path:
    """Decode copies of the real J1939 log, an hour apart by day. Each run's input is deleted, to spare the disk."""
    lake, folder = work / "lake", work / "input"
    bodies = real_logs.noisy(real_logs.SAMPLES / real_logs.J1939[0])
    for first in range(0, DAYS, DAYS_A_RUN):
        real_logs.grow(folder, [], 0)
        for day in range(first, first + DAYS_A_RUN):
            for device in DEVICES:
                session = folder / device / f"{day + 1:08d}"
                session.mkdir(parents=True)
                for split in range(LOGS_A_DAY):
                    start_ns = (_START_S + 86_400 * day + 3600 * split + DEVICES.index(device)) * 10**9
                    log = real_logs._stamped(next(bodies), device, day + 1, split + 1, start_ns)
                    (session / f"{split + 1:08d}.MF4").write_bytes(log)
        # Not by `timed`, which would first write the input to the disk.
        subprocess.run(
            [*BUSLAKE, "backlog", folder, lake], check=True, capture_output=True, env=os.environ | ENVIRONMENT
        )
        shutil.rmtree(folder)
    return lake


def write_vendor_layout(lake: Path, folder: Path) -> Path:
    """The rows of each log as a file of its own, with pyarrow's defaults."""
    snapshot = Lake(str(lake)).snapshot()
    files = {k: f for device in DEVICES for k, f in snapshot.items(files_of(f"{device}/{MESSAGE}")).items()}

    def split(key: str) -> None:
        rows, start, day = pq.read_table(lake / key), 0, (folder / key).parent
        day.mkdir(parents=True, exist_ok=True)
        for owner, count in files[key].parts:
            pq.write_table(rows.slice(start, count), day / f"{owner}.parquet", store_schema=False)
            start += count

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(split, files))
    return folder


def upload(folder: Path) -> str:
    source, bucket = open_store(str(folder)), open_store(f"s3://{servers.BUCKET}/{folder.name}")
    bucket.each(lambda entry: bucket.write(entry.key, source.read(entry.key)), list(source.walk()))
    return bucket.root


def compare(place: str, lake: object, vendor: object, threshold: float, repeats: int) -> Iterator[Result]:
    """`buslake sql` is timed as a whole command, and `connect` from connecting to the result. So is the baseline."""

    def inside(timing: Timing) -> float:
        return float(timing.output.partition(" ")[0])

    for name, form in QUERIES.items():
        query = form.format(threshold=threshold)
        theirs, command, connected = (
            [timed(*arguments, query) for _ in range(repeats)]
            for arguments in (
                (sys.executable, query_baseline.__file__, vendor),
                (*BUSLAKE, "sql", lake),
                (sys.executable, "-c", _CONNECT, lake),
            )
        )
        results = {timing.output.partition(" ")[2] for timing in theirs + connected}
        if len(results) != 1 or "[]\n" in results:
            raise RuntimeError(f"{name}: the results differ or are empty: {results}")
        for way, timings, seconds in (("sql", command, lambda t: t.seconds), ("connect", connected, inside)):
            ours, baseline = min(map(seconds, timings)), min(map(seconds, theirs))
            detail = f"{ours:.3f} s against {baseline:.3f} s"
            yield Result(f"query {place}, {way}: {name}", baseline / ours, "x", "at least", 2, detail)


def run(work: Path) -> Iterator[Result]:
    lake = build_lake(work)
    vendor = write_vendor_layout(lake, work / "vendor")
    with buslake.connect(lake) as connection:
        (threshold,) = connection.execute(f"SELECT quantile_disc(EngineSpeed, 0.999) FROM {ONE}").fetchone()
    yield from compare("on disk", lake, vendor, threshold, repeats=3)
    with servers.minio(work / "minio") as port:
        os.environ.update(servers.credentials(port))
        remote = upload(lake)
        timed(*BUSLAKE, "map", remote)
        yield from compare("on MinIO", remote, upload(vendor), threshold, repeats=1)
