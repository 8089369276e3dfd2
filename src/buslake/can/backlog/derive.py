"""Bringing up to date all that follows from a device's committed logs.

Nothing is handed over from the batches: what is stale is found from the lake's own records, so a
run that was killed in between, or a log that came late, is put right by the next run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from buslake.can.backlog.planning import DecodeContext, DecodePlan, check_basis, is_outdated
from buslake.can.backlog.split_transfers import join_transfers
from buslake.can.derived.custom_messages import compute_custom
from buslake.can.derived.series import DeviceTables, digest
from buslake.can.derived.trips import compute_trips, period
from buslake.can.inputs.rules import Rules
from buslake.can.records import (
    ADOPTION,
    CHECKS,
    DECODINGS,
    DERIVED_FROM,
    INPUTS,
    LOGS,
    LogCheck,
    all_logs,
    device_tables,
    logs_of,
)
from buslake.errors import SettingsError
from buslake.lake.integrity import damage_error
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, all_files
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.log.summaries import inputs_below
from buslake.lake.transaction import Transaction
from buslake.storage import open_parent


@dataclass(frozen=True)
class DeviceWork:
    """One device whose derived tables are to be brought up to date."""

    context: DecodeContext
    rules: Rules
    device: str
    logs: dict[str, str]
    """The ids of its logs that came from this run's input folder, by the path of each file."""
    basis: str
    """The `check_basis` when they were looked up."""

    def __str__(self) -> str:
        return f"device {self.device}"


def find_changed_devices(plan: DecodePlan) -> list[DeviceWork]:
    """The input folder's devices whose logs, DBCs or control files changed since they were last derived.

    Devices of other folders have DBCs and control files of their own, and are left alone.
    """
    snapshot = plan.context.lake.snapshot()
    context = plan.context

    @cache
    def has_changed(device: str) -> bool:
        check = snapshot.get(CHECKS, device)
        if not check or check.basis != check_basis(context, snapshot, device):
            return True
        return snapshot.get(DERIVED_FROM, device) != _state(context, plan.rules, device, snapshot)

    adopted = {device for device, _ in device_tables(snapshot)} - set(snapshot.names(LOGS))
    logs: defaultdict[str, dict[str, str]] = defaultdict(dict, {d: {} for d in adopted if has_changed(d)})
    for path, source in inputs_below(snapshot, INPUTS, context.prefix, "device", has_changed):
        if source.owner:
            logs[str(source.counts["device"])][path] = source.owner
    return [
        DeviceWork(context, plan.rules, device, logs[device], check_basis(context, snapshot, device))
        for device in sorted(logs)
    ]


def derive_device(work: DeviceWork) -> Counter[str]:
    """Join one device's transfers across logs, then compute its custom messages, events and trips."""
    lake = work.context.lake
    rules = work.rules
    state = _state(work.context, rules, work.device, lake.log.head())
    written: Counter[str] = Counter()
    join_transfers(work.context, work.device, frozenset(work.logs.values()))
    if rules.custom:
        with device_transaction(lake, "backlog", work.device) as (transaction, tables):
            written["custom row"] = sum(compute_custom(transaction, tables, rules, c) for c in rules.custom)
    with device_transaction(lake, "backlog", work.device) as (transaction, tables):
        if rules.events:
            # It is slow to import, and most runs have no events.
            from buslake.can.derived.events import compute_events

            written["event"] = compute_events(transaction, tables, rules.events)
        written["trip"] = compute_trips(transaction, tables, rules.trips) if rules.trips else 0
        transaction.put(DERIVED_FROM, work.device, state)
        transaction.put(CHECKS, work.device, _check(work, transaction))
    return written


@contextmanager
def device_transaction(lake: Lake, job: str, device: str) -> Iterator[tuple[Transaction, DeviceTables]]:
    """Open a transaction over a device's tables, and commit it on leaving.

    The commit fails if another writer has changed the device's logs meanwhile.
    """
    with lake.transaction(job) as transaction:
        lake.snapshot()  # the files that it reads must be in place
        transaction.depend_on(logs_of(device))
        try:
            yield transaction, DeviceTables(lake.store, transaction.snapshot, device)
        except (
            FileNotFoundError
        ):  # unless it is damage, a compaction has overtaken us, and the step is tried again
            tables = [f"{device}/{name}" for name in transaction.snapshot.names(f"{FILES}{device}/")]
            absent = [key for key in all_files(transaction.snapshot, tables) if not lake.store.exists(key)]
            for key, fault in lake.still_faulty(dict.fromkeys(absent, "missing")).items():
                raise damage_error(lake.store, key, fault) from None
            raise
        transaction.commit()


def _check(work: DeviceWork, transaction: Transaction) -> LogCheck:
    """Note the logs that are still outdated, since their files could not be read, and mark those inputs as stale."""
    snapshot = transaction.snapshot
    logs = [log for log in all_logs(snapshot, work.device).values() if not log.is_forgotten]
    outdated = {log.id for log in logs if is_outdated(work.context, snapshot, work.device, log, log.decoding)}
    held_back = {
        key
        for key in {log.decoding for log in logs}
        if getattr(snapshot.get(DECODINGS, key), "is_stale", False)
    }
    earlier = snapshot.get(CHECKS, work.device)
    stale = 0
    for log in logs:
        is_behind = (log.id in outdated and not log.is_lost) or log.decoding in held_back
        source = snapshot.get(INPUTS, log.path) if is_behind or (earlier and earlier.stale) else None
        if not source or source.owner not in (log.id, ""):
            continue
        # A log of another folder has that folder's DBCs, unless it is no longer there.
        is_ours = log.path.startswith(work.context.prefix) or (
            is_behind != source.stale and _is_gone(log.path)
        )
        if is_ours and source.stale != is_behind:
            transaction.put(INPUTS, log.path, replace(source, stale=is_behind))
        stale += is_behind if is_ours else source.stale
    paths = [path for path, owner in work.logs.items() if owner in outdated]
    return LogCheck(work.basis, (min(paths), max(paths)) if paths else None, stale)


def _is_gone(path: str) -> bool:
    with suppress(OSError, SettingsError):
        store, key = open_parent(path)
        return not store.exists(key)
    return False


def _state(context: DecodeContext, rules: Rules, device: str, snapshot: Snapshot) -> str:
    """Digest all that a device's derived tables depend on."""
    dates = rules.trips and period(rules.trips)
    versions = [snapshot.version(name) for name in (LOGS + device, ADOPTION.name)]
    return digest(versions, context.root, rules, dates, context.dbcs.digest)
