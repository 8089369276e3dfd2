"""A lake and its input folder as years of a fleet's uploads would leave them, grown from one real log.

Every record is that log's, under new digests, counters and times. The files are links to its files.
"""

import os
import random
import shutil
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from benchmarks import real_logs
from benchmarks.harness import BUSLAKE, timed
from buslake.can.days import day_folder
from buslake.can.records import INPUTS, LISTS, all_logs, locations_of, logs_of
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, files_of
from buslake.lake.transaction import Transaction

LOGS_A_DAY, HOUR_US, FIRST_DAY = 24, 3600 * 10**6, 20_000
_DEVICES_A_COMMIT = 25
_VARYING = ("frames", "decoded", "unknown", "rows")


class Fleet:
    """Each device uploads a log an hour, and a session is a day. Past days are compacted."""

    def __init__(self, work: Path, model: str, devices: int) -> None:
        self.folder, self.lake = work / "input", Lake(str(work / "lake"))
        self.uploaded = {f"BE4C{number:04X}": 0 for number in range(devices)}
        self._model = (real_logs.SAMPLES / model).read_bytes()
        self._random = random.Random(1)
        self.folder.mkdir(parents=True)
        for dbc in real_logs.SAMPLES.glob("fleet/*.dbc"):
            shutil.copyfile(dbc, self.folder / dbc.name)
        path = self.upload("BE4C0000")
        timed(*BUSLAKE, "backlog", self.folder, self.lake.store.root)
        first = self.lake.snapshot()
        (self._log,), (self._source,) = all_logs(first, "BE4C0000").values(), first.items(INPUTS).values()
        self._files = {
            table: next(iter(first.items(files_of(f"BE4C0000/{table}")).items()))
            for table in first.names(f"{FILES}BE4C0000/")
            if table != LISTS
        }
        self.tables = len(self._files)
        self._originals = {device: shutil.copyfile(path, work / device) for device in self.uploaded}

    def upload(self, device: str) -> Path:
        """Write a device's next log into the folder."""
        path, day, hour = self._next(device)
        start_ns = (day * 24 + hour) * HOUR_US * 1000
        path.write_bytes(real_logs._stamped(self._model, device, day - FIRST_DAY + 1, hour + 1, start_ns))
        return path

    def age(self, logs: int) -> None:
        """Give each device that many logs."""
        devices = list(self.uploaded)
        for start in range(0, len(devices), _DEVICES_A_COMMIT):
            with self.lake.transaction("backlog") as transaction:
                for device in devices[start : start + _DEVICES_A_COMMIT]:
                    while (left := logs - self.uploaded[device]) > 0:
                        self._add(
                            transaction, device, min(left, LOGS_A_DAY - self.uploaded[device] % LOGS_A_DAY)
                        )
                transaction.commit()

    def drip(self, devices: Iterable[str]) -> None:
        """Commit one log of each of these, as uploads do."""
        for device in devices:
            with self.lake.transaction("backlog") as transaction:
                self._add(transaction, device, 1)
                transaction.commit()

    def _next(self, device: str) -> tuple[Path, int, int]:
        days, hour = divmod(self.uploaded[device], LOGS_A_DAY)
        self.uploaded[device] += 1
        path = self.folder / f"{device}/{days + 1:08d}/{hour + 1:08d}-{self._hex(8).upper()}.MF4"
        if not hour:
            path.parent.mkdir(parents=True)
        return path, FIRST_DAY + days, hour

    def _hex(self, digits: int) -> str:
        return self._random.randbytes(digits // 2).hex()

    def _add(self, transaction: Transaction, device: str, count: int) -> None:
        """Record some logs of one day, with one file in each table."""
        logs = []
        stamp = str(os.stat(self._originals[device]).st_mtime_ns)
        length = self._log.span[1] - self._log.span[0]
        for _ in range(count):
            path, day, hour = self._next(device)
            os.link(self._originals[device], path)
            start, session, split = (day * 24 + hour) * HOUR_US, day - FIRST_DAY + 1, hour + 1
            log = replace(
                self._log,
                id=self._hex(16),
                path=str(path),
                stem=f"{session:08d}_{split:08d}",
                content=self._hex(16),
                digest=self._hex(32),
                prefix_digests=self._hex(len(self._log.prefix_digests)),
                span=(start, start + length),
                session=session,
                split=split,
            )
            identity = {"device": device, "digest": log.content, "session": session, "split": split}
            counts = {
                name: n and n + self._random.randrange(999)
                for name, n in self._source.counts.items()
                if name in _VARYING
            }
            source = replace(
                self._source,
                stamp=stamp,
                owner=log.id,
                run=self._hex(12),
                counts=self._source.counts | counts | identity,
            )
            start_digest = self._hex(16)
            transaction.put(INPUTS, log.path, source)
            transaction.put(logs_of(device), start_digest, [log])
            transaction.put(locations_of(log.content), log.content, (device, start_digest))
            logs.append(log)
        for table, (model, file) in self._files.items():
            key = f"{device}/{table}/{day_folder(day)}/{logs[0].stem}-{self._hex(20)}.parquet"
            os.makedirs(os.path.dirname(self.lake.store.url(key)), exist_ok=True)
            os.link(self.lake.store.url(model), self.lake.store.url(key))
            share, rest = divmod(file.rows, count)
            parts = tuple((log.id, share + (index < rest)) for index, log in enumerate(logs))
            span = (logs[0].span[0], logs[-1].span[1])
            transaction.put(files_of(f"{device}/{table}"), key, replace(file, parts=parts, span=span))
