"""backlog.json: which logs a run takes, and how they are batched."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Self

from pydantic import Field, model_validator

from buslake.can.inputs.devices import device_text, from_device_on
from buslake.can.inputs.folder import ControlModel
from buslake.errors import SettingsError
from buslake.storage.base import Entry


class BatchSize(ControlModel):
    min: int = Field(ge=1)
    max: int = Field(ge=1)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("min must not exceed max")
        return self


class _BacklogConfig(ControlModel):
    batch_size: BatchSize


class Backlog(ControlModel):
    config: _BacklogConfig
    files: list[str] = Field(min_length=1)


def select(name: str, backlog: Backlog, logs: Iterable[Entry]) -> list[Entry]:
    """The logs that the entries name, each once, in the order of their first mention."""
    paths = [
        "/".join(part for part in _comparable(text.strip()).split("/") if part not in ("", "."))
        for text in backlog.files
    ]
    below = _below({*paths, *("/".join(from_device_on(path)) for path in paths)}, logs)
    chosen: dict[Entry, None] = {}
    problems = []
    for index, (text, path) in enumerate(zip(backlog.files, paths, strict=True)):
        found = below[path] or below["/".join(from_device_on(path))]
        if not found:
            problems.append(f"{name}: files[{index}]: {text!r} matches no log")
        chosen |= dict.fromkeys(found or ())
    if problems:
        raise SettingsError("\n".join(problems[:20]))
    return list(chosen)


def _below(paths: set[str], logs: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The logs at or below each path, which starts at the input folder or at a device's."""
    below: dict[str, list[Entry]] = {path: [] for path in paths}
    parents = {path.rpartition("/")[0] for path in paths}
    for folder, found in groupby(logs, lambda log: _comparable(log.key).rpartition("/")[0]):
        its_logs = list(found)
        for parts in {tuple(folder.split("/")), tuple(from_device_on(folder))}:
            for depth in range(len(parts) if folder else 0):
                below.get("/".join(parts[: depth + 1]), []).extend(its_logs)
            parent = "/".join(parts)
            if parent not in parents:
                continue
            for log in its_logs:
                below.get(posixpath.join(parent, _comparable(log.key).rpartition("/")[2]), []).append(log)
    return below


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").lower()


def batches(root: str, logs: Iterable[Entry], size: BatchSize, limit_bytes: int) -> list[list[Entry]]:
    """The vendor's batches, cut further where they exceed `limit_bytes`."""
    devices: defaultdict[str, defaultdict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for log in logs:
        devices[device_text(root, log.key)][log.key.rpartition("/")[0]].append(log)
    by_count = (batch for sessions in devices.values() for batch in _by_count(sessions.values(), size))
    return [piece for batch in by_count for piece in _by_bytes(batch, limit_bytes)]


def _by_count(sessions: Iterable[list[Entry]], size: BatchSize) -> Iterator[list[Entry]]:
    """A session of `min` logs or more runs alone, in slices of `max`. Smaller ones are pooled, uncut."""
    pool: list[Entry] = []
    for session in sessions:
        if len(session) >= size.min:
            yield from (session[start : start + size.max] for start in range(0, len(session), size.max))
            continue
        if len(pool) + len(session) > size.max:
            yield pool
            pool = []
        pool += session
    if pool:
        yield pool


def _by_bytes(batch: list[Entry], limit_bytes: int) -> Iterable[list[Entry]]:
    """Pieces of about equal size, so that workers finish together."""
    total = sum(log.size for log in batch) + 1
    count = -(-total // limit_bytes)
    pieces: defaultdict[int, list[Entry]] = defaultdict(list)
    done = 0
    for log in batch:
        pieces[(done + log.size // 2) * count // total].append(log)
        done += log.size
    return pieces.values()
