"""How commits scale with the number of workers, and how many requests a log costs on an object store."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import real_logs
from benchmarks.cluster_model import Outcome, simulate
from benchmarks.harness import BUSLAKE, Result, timed
from buslake.storage import open_store
from tests import servers


def _scaling(work: Path) -> Iterator[Result]:
    def run(workers: int) -> Outcome:
        return simulate(work / f"simulated-{workers}", workers, duration_s=7 if workers == 64 else 2.8)

    outcomes = {1: run(1)}
    with ThreadPoolExecutor() as pool:  # both mostly wait
        outcomes |= zip((4, 16), pool.map(run, (4, 16)), strict=True)
    outcomes[64] = run(64)
    for workers, outcome in outcomes.items():
        speedup = outcome.batches_per_s / outcomes[1].batches_per_s
        yield Result(
            f"simulated cluster of {workers}: share of linear",
            100 * speedup / workers,
            "%",
            "at least" if workers == 64 else None,
            80,
            f"{speedup:.1f}x; {outcome.batches_per_s:.2f} batches/s, {outcome.batches_per_record:.1f} a record; "
            f"{outcome.requests:.0f} requests and {outcome.cpu_ms:.0f} CPU ms a batch",
        )


def _requests(work: Path, port: int, name: str, models: list[str]) -> Result:
    folder = real_logs.grow(work / name, models, 400)
    source, bucket = open_store(str(folder)), open_store(f"s3://{servers.BUCKET}/{name}")
    for entry in source.walk():
        bucket.write(entry.key, source.read(entry.key))
    methods: Counter[str] = Counter()
    with servers.proxy(port, fault=lambda line: methods.update([line.split()[0]])) as counted:
        command = (*BUSLAKE, "backlog", bucket.root, f"{bucket.root}-lake", "--json")
        logs = json.loads(timed(*command, env=servers.credentials(counted)).output)["logs_decoded"]
    files = sum(entry.key.endswith(".parquet") for entry in open_store(f"{bucket.root}-lake").walk())
    kinds = ", ".join(f"{count} {method}" for method, count in methods.most_common())
    detail = f"{logs} logs into {files} files: {kinds}"
    return Result(
        f"backlog on S3, grown from {name} logs: requests", methods.total() / logs, "a log", detail=detail
    )


def run(work: Path) -> Iterator[Result]:
    yield from _scaling(work)
    with servers.minio(work / "minio") as port:
        os.environ.update(servers.credentials(port))
        yield _requests(work, port, "J1939", real_logs.J1939)
        yield _requests(work, port, "other", real_logs.OTHER_FIRMWARES)
