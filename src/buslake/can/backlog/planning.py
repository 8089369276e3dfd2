"""Deciding what a run has to do. Nothing is written until every DBC and control file has passed."""

import secrets
from dataclasses import dataclass, field
from functools import cache, partial

from buslake.can.decode.routing import Codebook, scope
from buslake.can.inputs import backlog_file as selection
from buslake.can.inputs.dbc_set import Library, signal_rows
from buslake.can.inputs.folder import Folder, device_of, parse_control
from buslake.can.inputs.name_check import check_names
from buslake.can.inputs.rules import Rules
from buslake.can.records import INPUTS, LOGS, NAMES, SIGNALS, WATCHED, Log, all_logs
from buslake.can.settings import BacklogSettings, DecodeSettings
from buslake.can.vendor.adoption import adopt_files
from buslake.can.vendor.dashboard_tables import device_names
from buslake.errors import SettingsError
from buslake.lake.lake import Lake
from buslake.lake.log.records import Source
from buslake.lake.log.snapshot import Snapshot
from buslake.storage import open_parent
from buslake.storage.base import Entry
from buslake.version import VERSION

BATCH_BYTES = 96 << 20
"""Bounds a worker's memory, and the work that a stopped run loses."""
PASSWORDS = "passwords.json"
_SMALLEST_BATCH_BYTES = 16 << 20
_DEFAULT_SIZE = selection.BatchSize(min=1024, max=1024)


@dataclass(frozen=True)
class Context:
    """What all steps of one run share. It holds no password: a worker reads those when it needs one."""

    lake: Lake
    root: str
    library: Library
    zone: str
    workers: int
    passwords: Entry | None
    announce: bool
    """Whether the events of new logs are to be emitted."""
    run: str = field(default_factory=lambda: secrets.token_hex(6))

    @property
    def password_version(self) -> str:
        """Tells when passwords.json changed. A digest of its content would let a reader test guesses."""
        return f"{VERSION} {self.passwords}"


@dataclass(frozen=True)
class Batch:
    context: Context
    logs: dict[Entry, Source | None]
    """Each with the lake's record of it when the plan was made."""

    def __str__(self) -> str:
        return next(iter(self.logs)).key + (f" and {len(self.logs) - 1} more" if len(self.logs) > 1 else "")


@dataclass(frozen=True)
class Plan:
    context: Context
    rules: Rules
    batches: list[Batch]
    selected: int
    earlier_rejects: int
    notices: list[str]


def plan_backlog(settings: BacklogSettings, lake: Lake) -> Plan:
    """Check the input folder, and batch the selected logs that are new, changed or affected by a changed DBC."""
    folder = Folder.open(settings.input)
    logs, size = _selection(settings, folder)
    return _plan(settings, lake, folder, logs, size, announce=False)


def plan_uploads(settings: DecodeSettings, lake: Lake) -> Plan:
    """Like a backlog's plan, over every log. The first run over a folder emits no events: its logs are old."""
    folder = Folder.open(settings.input)
    announce = bool(lake.log.head().get(WATCHED, folder.store.root))
    return _plan(settings, lake, folder, folder.logs, None, announce)


def _plan(
    settings: DecodeSettings,
    lake: Lake,
    folder: Folder,
    logs: list[Entry],
    size: selection.BatchSize | None,
    announce: bool,
) -> Plan:
    library = Library.load(folder, settings.out_of_range == "null")
    folder.control(PASSWORDS, dict[str, str])
    if "routing.json" in folder.others:
        folder.notices.append(
            "routing.json is unsupported and was not applied: all devices go to this one lake"
        )
    snapshot = lake.snapshot()
    rules = Rules.load(folder, settings.functions)
    folder.notices += check_names(rules, library, lake, snapshot)
    context = Context(
        lake,
        folder.store.root,
        library,
        settings.timezone,
        settings.pool_size,
        folder.others.get(PASSWORDS),
        announce,
    )
    pending, earlier_rejects = _pending(context, snapshot, folder, logs)
    if pending and not library.databases and _is_bus_log(folder, next(iter(pending))):
        raise SettingsError(
            f"{settings.input} holds no DBC file; put one such as can1-engine.dbc in its root"
        )
    share = sum(log.size for log in pending) // settings.pool_size + 2
    limit = BATCH_BYTES if size else min(max(share, _SMALLEST_BATCH_BYTES), BATCH_BYTES)
    batches = selection.batches(context.root, pending, size or _DEFAULT_SIZE, limit)
    if not snapshot.names(LOGS):  # the vendor's tool may have written here, and its rows must not be doubled
        folder.notices += adopt_files(lake).rejects
    _record_descriptions(lake, folder, library)
    return Plan(
        context,
        rules,
        [Batch(context, {log: pending[log] for log in batch}) for batch in batches],
        len(logs),
        earlier_rejects,
        folder.notices,
    )


def _selection(settings: BacklogSettings, folder: Folder) -> tuple[list[Entry], selection.BatchSize | None]:
    if settings.all:
        return folder.logs, None
    name = settings.backlog or "backlog.json"
    if settings.backlog:
        store, key = open_parent(settings.backlog)
        try:
            data = Folder(store, [], {}).read(store.stat(key))
        except (FileNotFoundError, IsADirectoryError):
            raise SettingsError(f"{name}: there is no such file") from None
        backlog: selection.Backlog | None = parse_control(name, data, selection.Backlog, folder.notices)
    else:
        backlog = folder.control(name, selection.Backlog)
    if backlog is None:
        return folder.logs, None
    return selection.select(name, backlog, folder.logs), backlog.config.batch_size


def _pending(
    context: Context, snapshot: Snapshot, folder: Folder, entries: list[Entry]
) -> tuple[dict[Entry, Source | None], int]:
    """The logs to read, with what the lake knows of them, and how many others are unchanged rejects."""
    logs = cache(partial(all_logs, snapshot))
    sources = snapshot.items(INPUTS)
    pending: dict[Entry, Source | None] = {}
    again: set[str] = set()
    rejects = 0
    for entry in entries:
        source = sources.get(folder.store.url(entry.key))
        if not source or not source.matches(entry):
            pending[entry] = source
        elif source.status == "rejected":
            if source.settings in (VERSION, context.password_version):
                rejects += 1
            else:
                pending[entry] = source
        elif (
            (log := logs(device := str(source.counts["device"])).get(source.owner))
            and source.counts["digest"] == log.content  # a cut copy cannot stand in for the whole log
            and log.id not in again
            and is_outdated(context, snapshot, device, log, log.profile)
        ):
            pending[entry] = source
            again.add(log.id)
        else:
            rejects += source.status == "partial"
    return pending, rejects


def is_outdated(context: Context, snapshot: Snapshot, device: str, log: Log, profile: str) -> bool:
    """Whether today's DBCs and settings would give other rows for the frames that a profile describes."""
    if log.zone not in ("", context.zone):
        return True
    return context.library.would_change(snapshot, profile, codebook_of(context, log.path, device))


def codebook_of(context: Context, path: str, device: str) -> Codebook:
    """dbc-groups.json names devices by their folder, as the vendor reads it, or else by their header."""
    return context.library.codebook(device_of(context.root, path.removeprefix(f"{context.root}/")), device)


def _is_bus_log(folder: Folder, entry: Entry) -> bool:
    """Files of signals that are already decoded need no DBC, but a CANedge writes none of those."""
    with folder.store.open(entry.key) as file:
        start = file.read(19)
    return start.startswith(b"Generic File") or start[16:] == b"CE "


def _record_descriptions(lake: Lake, folder: Folder, library: Library) -> None:
    with lake.transaction("backlog") as transaction:
        defined = {(scope(d), message.name) for d in library.databases.values() for message in d.messages}
        for name, rows in transaction.snapshot.items(SIGNALS).items():
            if name not in library.present and all((row["bus"], row["message"]) in defined for row in rows):
                transaction.delete(SIGNALS, name)  # it lives on under another name
        for name, database in library.databases.items():
            transaction.declare(SIGNALS, name, signal_rows(database))
        for device, name in device_names(folder).items():
            transaction.declare(NAMES, device, name)
        transaction.commit()
