"""The DBC files of an input folder, and which of them each device uses."""

import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import xxhash
from pydantic import Field

from buslake.can.databases.formats import database_suffixes, read_databases
from buslake.can.databases.model import Database, is_from_files
from buslake.can.decode.routing import Router, scope
from buslake.can.identifiers import identifier_text
from buslake.can.inputs.folder import ControlModel, Device, InputFolder
from buslake.can.records import DECODINGS, Decoding
from buslake.errors import SettingsError
from buslake.lake.log.snapshot import Snapshot

_GROUPS = "dbc-groups.json"

_read = lru_cache(maxsize=64)(read_databases)  # a remote worker gets the same files with every batch


class _DbcGroup(ControlModel):
    devices: list[Device] = Field(min_length=1)
    dbc_files: list[str] = Field(min_length=1)


class _DbcGroups(ControlModel):
    common_dbc_files: list[str] = Field(default=[])
    dbc_groups: list[_DbcGroup]


class DatabaseSet:
    """The databases of an input folder, with a router for each group of devices. Threads may share it."""

    def __init__(
        self,
        files: dict[str, bytes],
        groups: dict[str, tuple[str, ...]],
        present: set[str],
        null_out_of_range: bool,
    ) -> None:
        self._arguments = (files, groups, present, null_out_of_range)
        self._by_file = {file: _read(file, data) for file, data in files.items()}
        self.databases = {database.name: database for found in self._by_file.values() for database in found}
        self._present = present
        self.digest = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(self._arguments, order="sorted"))
        self._groups = groups
        self._default = tuple(name for name in files if "/" not in name)
        self._null_out_of_range = null_out_of_range
        self._routers: dict[tuple[str, ...], Router] = {}
        self._would_change: dict[tuple[str, Router], bool] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return DatabaseSet, self._arguments

    @classmethod
    def load(cls, folder: InputFolder, null_out_of_range: bool) -> "DatabaseSet":
        dbcs = {key: entry for key, entry in folder.others.items() if key.endswith(database_suffixes())}
        groups: dict[str, tuple[str, ...]] = {}

        def find(names: list[str], place: str) -> Iterator[str]:
            for index, name in enumerate(names):
                if not (entry := dbcs.get(name.strip().replace("\\", "/").lower())):
                    raise SettingsError(
                        f"{_GROUPS}: {place}[{index}]: there is no file {name!r} in the input"
                    )
                yield entry.key

        if content := folder.control(_GROUPS, _DbcGroups):
            common = list(find(content.common_dbc_files, "common_dbc_files"))
            for index, group in enumerate(content.dbc_groups):
                names = tuple(sorted({*common, *find(group.dbc_files, f"dbc_groups[{index}].dbc_files")}))
                for device in group.devices:
                    if groups.setdefault(device, names) is not names:
                        folder.notices.append(
                            f"{_GROUPS}: {device} is in several groups; the first one applies"
                        )
        listed = {name for names in groups.values() for name in names}
        files = {e.key: folder.read(e) for e in dbcs.values() if "/" not in e.key or e.key in listed}
        loaded = cls(files, groups, {entry.key for entry in dbcs.values()}, null_out_of_range)
        folder.notices += [warning for database in loaded.databases.values() for warning in database.warnings]
        return loaded

    def router(self, *devices: str) -> Router:
        """Give the router of the first device that is in a group, or else that of all databases in the root."""
        names = next((self._groups[device] for device in devices if device in self._groups), self._default)
        with self._lock:
            if names not in self._routers:
                databases = [database for file in names for database in self._by_file[file]]
                self._routers[names] = Router(databases, self._null_out_of_range)
            return self._routers[names]

    def is_present(self, name: str) -> bool:
        """Tell whether a database's file is in the folder, in use or not. If not, its rows are left alone."""
        return is_from_files(name, self._present)

    def would_change(self, snapshot: Snapshot, key: str, router: Router) -> bool:
        """Tell whether `router` would give other rows than the decoding that is recorded under `key`."""
        if (key, router) not in self._would_change:
            decoding = snapshot.get(DECODINGS, key) or Decoding([], {})
            before = {
                name: dbc.digest
                for name, dbc in decoding.by_dbc.items()
                if dbc.digest and self.is_present(name)
            }
            self._would_change[key, router] = before != router.digests(decoding.keys)
        return self._would_change[key, router]


def signal_rows(database: Database) -> list[dict[str, Any]]:
    """The rows of `meta.signals` for one DBC."""
    bus = scope(database)
    return [
        {
            "dbc": database.name,
            "bus": bus,
            "identifier": identifier_text(message.identifier),
            "message": message.name,
            "message_full_name": message.full_name,
            "signal": signal.column,
            "original_name": signal.name,
            "full_name": signal.full_name,
            "unit": signal.unit,
            "minimum": signal.minimum if signal.has_range else None,
            "maximum": signal.maximum if signal.has_range else None,
            "comment": signal.comment,
            "labels": signal.labels,
        }
        for message in database.messages
        for signal in message.signals
    ]
