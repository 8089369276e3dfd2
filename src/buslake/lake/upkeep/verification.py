"""Comparing the files in a lake with its commits."""

from typing import NamedTuple

from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.parquet.arrow_writer import file_digest


class Problems(NamedTuple):
    checked: int
    missing: list[str]
    altered: list[str]
    stray: list[str]
    """Parquet files that a reader who lists folders would see, and our SQL would not."""


def all_files(snapshot: Snapshot) -> dict[str, DataFile]:
    return {
        key: file for table in snapshot.names(FILES) for key, file in snapshot.items(files_of(table)).items()
    }


def verify(lake: Lake) -> Problems:
    """Read every file. A writer's changes meanwhile are not taken for problems."""
    store = lake.store
    expected = all_files(lake.snapshot())

    def fault(key: str) -> str:
        try:
            with store.open(key) as stream:
                digest = file_digest(stream.read)
                sound = stream.tell() == expected[key].size and expected[key].digest in ("", digest)
        except FileNotFoundError:
            return "missing"
        return "" if sound else "altered"

    faults = dict(zip(expected, store.each(fault, expected), strict=True))
    listed = {entry.key for entry in store.walk() if entry.key.lower().endswith(".parquet")}
    current = all_files(lake.snapshot())
    stray = [key for key in listed - current.keys() - expected.keys() if not key.startswith("_")]
    return Problems(
        len(expected),
        sorted(key for key in current if faults.get(key) == "missing"),
        sorted(key for key in current if faults.get(key) == "altered"),
        sorted(key for key in stray if store.read_if_present(key) is not None),
    )
