"""A simulated cluster: a process per worker, which share nothing but a store that answers late.

Each worker runs one batch at a time through the lake's own transaction and its own `CloudStore`. Only the
decoding and the network are simulated: the one by waiting, the other by a folder whose requests are delayed.

One machine lacks the cores for 64 workers, so every wait lasts SLOW_MOTION times as long, and the measured time is
divided by that. The workers' CPU time would then count for too little, so the difference is added to each batch.
"""

import multiprocessing
import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import obstore.store

from buslake.lake.lake import Lake
from buslake.lake.log.records import DataFile, InputRecord, all_files, sources_of
from buslake.lake.log.snapshot import Section
from buslake.lake.transaction import Transaction
from buslake.retries import with_retries
from buslake.storage import cloud

REQUEST_S, WORK_S, SLOW_MOTION = 0.03, 0.4, 4
# The shape of a real batch: 96 MB of logs leave three records each, and about 50 kB in the commit log.
LOGS, FILES, DEVICES = 32, 20, 50
_INPUTS = sources_of("can")
_EARLIER_BATCHES = 64


class Outcome(NamedTuple):
    batches_per_s: float
    cpu_ms: float
    requests: float
    batches_per_record: float


class _LateClient:
    """Stands in for the client of a bucket. Half of each delay comes before the request takes effect."""

    def __init__(self, folder: Path, delay_s: float) -> None:
        self._client = obstore.store.LocalStore(folder, mkdir=True)
        self.delay_s = delay_s
        self.requests: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def request(*arguments: Any, **options: Any) -> Any:
            self.requests[name] += 1
            time.sleep(self.delay_s / 2)
            try:
                reply = getattr(self._client, name)(*arguments, **options)
                return list(reply) if name == "list" else reply
            finally:
                time.sleep(self.delay_s / 2)

        return request


class _File:
    """Stands in for a Parquet writer, since encoding is part of a batch's work."""

    def __init__(self, owners: list[str], path: Path) -> None:
        self.path = path
        self._parts = tuple((owner, 10_000) for owner in owners)

    def close(self) -> DataFile:
        size = self.path.write_bytes(b"PAR1")
        return DataFile(size, "0" * 16, self._parts, secrets.token_hex(8), (10**15, 10**15))

    def abandon(self) -> None:
        self.path.unlink(missing_ok=True)


def _open(folder: Path, delay_s: float) -> tuple[Lake, _LateClient]:
    client = _LateClient(folder, delay_s)
    real, cloud._client = cloud._client, lambda _: client
    try:
        return Lake("s3://simulated/lake"), client
    finally:
        cloud._client = real


def _batch(lake: Lake, device: int, name: str, work_s: float) -> None:
    with lake.transaction("backlog") as transaction:
        owners = _record_logs(transaction, f"{device % DEVICES:08X}", name)
        time.sleep(work_s)
        for number in range(FILES):  # a batch writes its files at its end
            table = f"{device % DEVICES:08X}/CAN1_Message{number}"
            with transaction.create_with(table, f"2026/05/01/{name}", partial(_File, owners)):
                pass
        transaction.commit()


def _record_logs(transaction: Transaction, device: str, name: str) -> list[str]:
    """Look up and write the records that a batch of new logs does, and return the logs' ids."""
    owners = [secrets.token_hex(8) for _ in range(LOGS)]
    for number, owner in enumerate(owners):
        path = f"s3://fleet/logs/{device}/{name}/{number:08d}.MF4"
        counts: dict[str, int | str] = {f"count_{n}": 100_000 for n in range(12)}
        for section, key, record in (
            (_INPUTS, path, InputRecord(3_000_000, secrets.token_hex(16), "loaded", owner, counts=counts)),
            (Section(f"can/homes/{owner[0]}", list[str]), owner, [device, owner]),
            (Section(f"can/logs/{device}", list[str]), owner, [path, secrets.token_hex(130)]),
        ):
            if transaction.get(section, key) is None:
                transaction.put(section, key, record)
    return owners


class _Totals(NamedTuple):
    batches: int
    seconds: float
    cpu_s: float
    requests: int


def _work(folder: Path, worker: int, duration_s: float, start: Any) -> _Totals:
    """Run batches for a while. The first and the last are not counted, since not all workers are busy then."""
    lake, client = _open(folder, 0)
    lake.log.head()
    client.delay_s = REQUEST_S * SLOW_MOTION
    start.wait()
    end = time.monotonic() + duration_s * SLOW_MOTION
    time.sleep(
        2 * WORK_S * SLOW_MOTION * worker / start.parties
    )  # or all would want the cores at one instant
    marks: list[_Totals] = []
    while time.monotonic() < end or len(marks) < 3:
        number = len(marks)
        marks.append(_Totals(number, time.monotonic(), time.process_time(), client.requests.total()))
        with_retries(
            "a batch", partial(_batch, lake, worker + number, f"{worker}_{number}", WORK_S * SLOW_MOTION)
        )
        if (start.parties, worker, number) == (64, 0, 1):
            # 64 workers need a checkpoint about every twelfth batch, and each has to load it. This run is shorter.
            lake.log.write_checkpoint(lake.log.head())
    spent = _Totals(*(last - first for first, last in zip(marks[1], marks[-1], strict=True)))
    return spent._replace(seconds=spent.seconds / SLOW_MOTION + spent.cpu_s * (1 - 1 / SLOW_MOTION))


def _create(folder: Path) -> None:
    lake, _ = _open(folder, 0)
    for number in range(_EARLIER_BATCHES):
        _batch(lake, number, f"earlier_{number}", 0)


def simulate(folder: Path, workers: int, duration_s: float) -> Outcome:
    """Run for so many simulated seconds, and check that the lake holds each batch once."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    with processes.Manager() as manager, ProcessPoolExecutor(workers, processes) as pool:
        pool.submit(_create, folder).result()
        start = manager.Barrier(workers)
        runs = [pool.submit(_work, folder, worker, duration_s, start) for worker in range(workers)]
        totals = [run.result() for run in runs]
    timed, head = sum(total.batches for total in totals), Lake(str(folder)).log.head()
    done = timed + 2 * workers
    files, listed = all_files(head), {str(path.relative_to(folder)) for path in folder.rglob("*.parquet")}
    stored = done + _EARLIER_BATCHES
    if (len(head.items(_INPUTS)), len(files)) != (stored * LOGS, stored * FILES) or files.keys() != listed:
        raise RuntimeError("the simulated workers lost or doubled a batch")
    return Outcome(
        sum(total.batches / total.seconds for total in totals),
        1000 * sum(total.cpu_s for total in totals) / timed,
        sum(total.requests for total in totals) / timed,
        done / (head.number - _EARLIER_BATCHES),
    )
