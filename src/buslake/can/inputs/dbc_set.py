"""The DBC files of an input folder, and which of them each device uses."""

import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import xxhash
from pydantic import Field

from buslake.can.databases.dbc import read_dbc
from buslake.can.databases.model import Database
from buslake.can.decode.routing import Codebook, scope
from buslake.can.identifiers import identifier_text
from buslake.can.inputs.folder import ControlModel, Device, Folder
from buslake.can.records import PROFILES, Profile
from buslake.errors import SettingsError
from buslake.lake.log.snapshot import Snapshot

_GROUPS = "dbc-groups.json"

_read = lru_cache(maxsize=64)(read_dbc)  # a remote worker gets the same files with every batch


class _Group(ControlModel):
    devices: list[Device] = Field(min_length=1)
    dbc_files: list[str] = Field(min_length=1)


class _Groups(ControlModel):
    common_dbc_files: list[str] = Field(default=[])
    dbc_groups: list[_Group]


class Library:
    def __init__(
        self,
        files: dict[str, bytes],
        groups: dict[str, tuple[str, ...]],
        present: set[str],
        null_out_of_range: bool,
    ) -> None:
        self._arguments = (files, groups, present, null_out_of_range)
        self.databases: dict[str, Database] = {name: _read(name, data) for name, data in files.items()}
        self.present = present
        """Every DBC in the folder, in use or not. The rows of one that is absent are left alone."""
        self.digest = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(self._arguments, order="sorted"))
        self._groups = groups
        self._default = tuple(name for name in files if "/" not in name)
        self._null_out_of_range = null_out_of_range
        self._codebooks: dict[tuple[str, ...], Codebook] = {}
        self._verdicts: dict[tuple[str, Codebook], bool] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Library, self._arguments

    @classmethod
    def load(cls, folder: Folder, null_out_of_range: bool) -> "Library":
        dbcs = {key: entry for key, entry in folder.others.items() if key.endswith(".dbc")}
        groups: dict[str, tuple[str, ...]] = {}

        def find(names: list[str], place: str) -> Iterator[str]:
            for index, name in enumerate(names):
                if not (entry := dbcs.get(name.strip().replace("\\", "/").lower())):
                    raise SettingsError(
                        f"{_GROUPS}: {place}[{index}]: there is no file {name!r} in the input"
                    )
                yield entry.key

        if content := folder.control(_GROUPS, _Groups):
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
        library = cls(files, groups, {entry.key for entry in dbcs.values()}, null_out_of_range)
        folder.notices += [
            warning for database in library.databases.values() for warning in database.warnings
        ]
        return library

    def codebook(self, *devices: str) -> Codebook:
        """That of the first device that is in a group, else that of all DBCs in the root."""
        names = next((self._groups[device] for device in devices if device in self._groups), self._default)
        with self._lock:
            if names not in self._codebooks:
                self._codebooks[names] = Codebook([self.databases[n] for n in names], self._null_out_of_range)
            return self._codebooks[names]

    def would_change(self, snapshot: Snapshot, digest: str, codebook: Codebook) -> bool:
        """Whether decoding the frames of a profile again would give other rows."""
        if (digest, codebook) not in self._verdicts:
            profile = snapshot.get(PROFILES, digest) or Profile([], {})
            before = {
                name: use.effect for name, use in profile.uses.items() if use.effect and name in self.present
            }
            self._verdicts[digest, codebook] = before != codebook.effects(profile.keys)
        return self._verdicts[digest, codebook]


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
