"""Finding the trial files that the lake does not hold yet."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from buslake.errors import SettingsError
from buslake.lake.lake import Lake
from buslake.lake.log.snapshot import Snapshot
from buslake.mqtt.records import CONTENTS, INPUTS, PASSED_OVER
from buslake.storage import open_parent, open_store
from buslake.storage.base import Entry

_NAME = re.compile(r"\.(?:(metadata)|json|jsonl|ndjson)(?:\.gz)?$", re.IGNORECASE)
_BATCH_BYTES = 64 << 20
_BATCH_FILES = 500


class TrialFile(NamedTuple):
    url: str
    entry: Entry
    certain: bool = True
    """False for a JSON file that was merely found in a folder, and may be something else."""

    @property
    def path(self) -> str:
        """The URL as the lake records it, which must be valid text."""
        return os.fsencode(self.url).decode(errors="backslashreplace")


class Plan(NamedTuple):
    batches: list[list[TrialFile]]
    """Each is one transaction. Small files share one, so that they do not each leave a file per topic."""
    unchanged: int
    unchanged_rejects: int


def plan(lake: Lake, locations: Sequence[str]) -> Plan:
    snapshot = lake.snapshot()
    sources, passed_over = snapshot.items(INPUTS), snapshot.items(PASSED_OVER)
    found = {file.path: file for location in locations for file in _files_at(location, lake.store.url(""))}
    due = {file.path: file for file in _orphaned_copies(snapshot)}
    unchanged = rejects = 0
    for path, file in found.items():
        source = sources.get(path)
        if source and source.matches(file.entry) and path not in due:
            unchanged += 1
            rejects += source.status in ("partial", "rejected")
        elif file.certain or source or passed_over.get(path) != file.entry.stamp:
            due[path] = file._replace(certain=file.certain or source is not None)
    batches: list[list[TrialFile]] = []
    size = 0
    for _, file in sorted(due.items()):
        size += file.entry.size
        if not batches or size > _BATCH_BYTES or len(batches[-1]) == _BATCH_FILES:
            batches.append([])
            size = file.entry.size
        batches[-1].append(file)
    return Plan(batches, unchanged, rejects)


def _file_at(location: str) -> TrialFile | None:
    if "://" not in location and not os.path.isfile(os.path.expanduser(location)):
        return None
    if "://" in location and location.rstrip("/").count("/") < 3:
        return None  # a whole bucket
    store, key = open_parent(location.rstrip("/"))
    with suppress(FileNotFoundError):
        return TrialFile(store.url(key), store.stat(key))
    return None


def _files_at(location: str, lake_url: str) -> Iterator[TrialFile]:
    if not location.endswith("/") and (file := _file_at(location)):
        yield file
        return
    store = open_store(location)
    if store.is_local and not os.path.isdir(store.root):
        raise SettingsError(f"{location}: no such file or folder")
    for entry in store.walk():
        url, name = store.url(entry.key), _NAME.search(entry.key)
        hidden = "/." in f"/{entry.key}"
        if name and not hidden and not url.startswith(f"{lake_url}_"):
            yield TrialFile(url, entry, certain=bool(name[1]))


def _orphaned_copies(snapshot: Snapshot) -> Iterator[TrialFile]:
    """Copies that added nothing because of a file which has since changed. They now hold its old lines."""
    for path, source in snapshot.items(INPUTS).items():
        orphaned = source.status == "duplicate" and not snapshot.get(CONTENTS, source.owner)
        if orphaned and (file := _file_at(path)):
            yield file
