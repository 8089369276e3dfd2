"""Reading a file, and finding the log that it holds among those of the lake."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import xxhash

from buslake.can.backlog.duplicates import Fingerprint, differs_only_in_start, fingerprint_of, recognise
from buslake.can.backlog.planning import (
    DecodeContext,
)
from buslake.can.frames import Recording
from buslake.can.inputs.devices import device_name
from buslake.can.inputs.folder import parse_control
from buslake.can.logs.containers import unwrap
from buslake.can.logs.formats import read_log
from buslake.can.records import (
    INPUTS,
    LogRecord,
    locations_of,
    logs_of,
)
from buslake.errors import BadInputError
from buslake.lake.log.records import safe_name
from buslake.lake.transaction import Transaction
from buslake.storage import open_parent, open_store


@dataclass
class LogFile:
    """A file that was read and looked up in the lake."""

    key: str
    path: str
    recording: Recording
    fingerprint: Fingerprint
    device: str
    start_digest: str
    known: LogRecord | None
    succeeds_known: bool

    @property
    def owner(self) -> str:
        if self.known:
            return self.known.id
        return xxhash.xxh3_64_hexdigest(f"{self.fingerprint.content} {self.path}".encode())

    @property
    def is_shorter_piece(self) -> bool:
        """Whether the lake has more of this log than the file does."""
        if self.known is None or self.succeeds_known:
            return False
        return self.known.content != self.fingerprint.content

    @property
    def stem(self) -> str:
        if self.recording.session is None:
            return safe_name(PurePosixPath(self.key).stem, 60)
        return f"{self.recording.session:08d}_{self.recording.split:08d}"

    @property
    def identity(self) -> dict[str, int | str]:
        """The columns of `meta.sources` that say which log it is."""
        columns: dict[str, int | str] = {"device": self.device, "digest": self.fingerprint.content}
        if self.recording.session is not None and self.recording.split is not None:
            columns |= {"session": self.recording.session, "split": self.recording.split}
        return columns


class LogIndex:
    """The lake's records of logs, as one transaction sees and changes them."""

    def __init__(self, context: DecodeContext, transaction: Transaction) -> None:
        self._context = context
        self._transaction = transaction

    def read(self, key: str, path: str, read: Callable[[], bytes]) -> LogFile:
        """Read a file and look it up in the lake. Its bytes are let go on return, before its frames are copied."""
        data = unwrap(read(), self._password)
        recording = read_log(data, self._context.zone)
        trusted = memoryview(data)[: recording.trusted_bytes]
        fingerprint = fingerprint_of(trusted, recording)
        device = (
            device_name(recording.device)
            if recording.device
            else self._context.devices.at(self._context.root, key)
        )
        locations = locations_of(fingerprint.content)
        location = self._transaction.get(locations, fingerprint.content) or (device, fingerprint.start_digest)
        self._transaction.put(locations, fingerprint.content, location)
        device, start_digest = location
        candidates = self._transaction.get(logs_of(device), start_digest) or []
        known, succeeds = recognise(trusted, recording, fingerprint, path, candidates, self._reread)
        if not known and (known := self._under_other_start(path, device, recording)):
            succeeds = True
        return LogFile(key, path, recording, fingerprint, device, start_digest, known, succeeds)

    def record(self, device: str, start_digest: str, log: LogRecord) -> None:
        recorded = self._transaction.get(logs_of(device), start_digest) or []
        others = [other for other in recorded if other.id != log.id]
        self._transaction.put(logs_of(device), start_digest, [*others, log])

    def follow_mended_start(self, file: LogFile) -> None:
        """Take a log out from under its former start, and let copies that still have that start find it."""
        start_digest, group = self._group_of(file.device, file.known.content if file.known else "")
        if file.known and group and start_digest != file.start_digest:
            self._transaction.put(
                logs_of(file.device), start_digest, [o for o in group if o.id != file.owner]
            )
            content = file.known.content
            self._transaction.put(locations_of(content), content, (file.device, file.start_digest))

    def _under_other_start(self, path: str, device: str, recording: Recording) -> LogRecord | None:
        """Find the log that was at this path, if only its start time has been mended."""
        source = self._transaction.get(INPUTS, path)
        if source is None:
            return None
        for log in self._group_of(device, str(source.counts.get("digest", "")))[1]:
            if log.path == path and differs_only_in_start(recording, log):
                return log
        return None

    def _group_of(self, device: str, content: str) -> tuple[str, list[LogRecord]]:
        """The start digest under which a content is recorded, and the device's logs that have it."""
        location = self._transaction.get(locations_of(content), content) if content else None
        return (
            (location[1], self._transaction.get(logs_of(device), location[1]) or []) if location else ("", [])
        )

    def _reread(self, log: LogRecord) -> bytes | None:
        with suppress(FileNotFoundError, PermissionError, BadInputError):
            store, key = open_parent(log.path)
            return unwrap(store.read(key), self._password)
        return None

    @cached_property
    def _passwords(self) -> dict[str, str]:
        if not (entry := self._context.passwords):
            return {}
        content = parse_control(entry.key, open_store(self._context.root).read(entry.key), dict[str, str], [])
        return {device.strip().upper(): password for device, password in content.items()}

    def _password(self, device: str) -> str | None:
        return self._passwords.get(device, self._passwords.get("DEFAULT"))
