"""Comparing the files in a lake with its commits."""

import os
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from buslake.errors import DamagedLakeError
from buslake.lake.integrity import Fault, find_faults
from buslake.lake.lake import Lake
from buslake.lake.log import encoding
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.keys import COMMITS, COPIES, checkpoint_key, commit_key
from buslake.lake.log.records import REJECTS, all_files
from buslake.lake.log.snapshot import Commit, Snapshot
from buslake.storage.base import Entry, Store


class Problems(NamedTuple):
    checked: int
    missing: list[str]
    altered: list[str]
    """Or not readable."""
    stray: list[str]
    """Parquet files that a reader who lists folders would see, and our SQL would not."""


def verify(lake: Lake) -> Problems:
    """Read every file. A writer's changes meanwhile are not taken for problems."""
    listed = list(lake.store.walk())
    snapshot = lake.snapshot()
    files = all_files(snapshot)
    faults = lake.still_faulty(find_faults(lake.store, files, trust_seals=False))
    faults |= bookkeeping_faults(lake.log, snapshot)
    return Problems(
        len(files),
        sorted(key for key, fault in faults.items() if fault == "missing"),
        sorted(key for key, fault in faults.items() if fault != "missing"),
        [entry.key for entry in strays(lake.store, listed, files.keys())],
    )


def strays(store: Store, listed: Iterable[Entry], committed: Iterable[str]) -> list[Entry]:
    """The Parquet files of no commit. List the lake before taking the snapshot, or new files would count."""
    known = set(committed)
    parquet = (entry for entry in listed if entry.key.lower().endswith(".parquet"))
    in_tables = (entry for entry in parquet if entry.key.startswith(REJECTS) or not entry.key.startswith("_"))
    unknown = [entry for entry in in_tables if entry.key not in known]
    if store.is_local:  # what a link leads to is a committed file by another name, or lies outside the lake
        unknown = [
            entry for entry in unknown if os.path.realpath(store.url(entry.key)) == store.url(entry.key)
        ]
    return sorted(entry for entry in unknown if store.exists(entry.key))


def bookkeeping_faults(log: CommitLog, head: Snapshot) -> dict[str, Fault]:
    """The faults of the checkpoints and their shards, and of the commit records after the oldest sound one."""
    faults: dict[str, Fault] = {}
    sound = []
    shard_faults = cache(lambda name: list(log.checkpoints.files.faults(name)))
    for number in log.checkpoints.numbers():
        try:
            found = log.store.each(shard_faults, log.checkpoints.read(number).files())
            if log.store.exists(checkpoint_key(number)):  # or else its files have gone with it
                faults |= {key: "altered" if is_there else "missing" for of in found for key, is_there in of}
                sound += [number] if all(len(copies) < 2 for copies in found) else []
        except DamagedLakeError:
            faults[checkpoint_key(number)] = "altered"
        except FileNotFoundError:  # a writer has made a newer one
            continue

    def fault_of(key: str) -> Fault | None:
        try:
            encoding.decode(key, log.store.read(key), Commit)
        except FileNotFoundError:  # format 1 has no copies, and a full disk may have had no room for one
            return "missing" if key.startswith(COMMITS) else None
        except DamagedLakeError:
            return "altered"
        return None

    numbers = range(min(sound, default=0) + 1, head.number + 1)
    keys = [commit_key(number, folder) for number in numbers for folder in (COMMITS, COPIES)]
    return faults | {
        key: fault for key, fault in zip(keys, log.store.each(fault_of, keys), strict=True) if fault
    }
