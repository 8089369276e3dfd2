"""Bringing up to date all that follows from a device's committed logs.

Nothing is handed over from the batches: what is stale is found from the lake's own records, so a
run that was killed in between, or a log that came late, is put right by the next run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from buslake.can.backlog.planning import DecodeContext, DecodePlan
from buslake.can.backlog.split_transfers import join_transfers
from buslake.can.derived.custom_messages import compute_custom
from buslake.can.derived.series import DeviceTables, digest
from buslake.can.derived.trips import compute_trips, period
from buslake.can.inputs.rules import Rules
from buslake.can.records import ADOPTION, DERIVED_FROM, INPUTS, LOGS, device_tables, logs_of
from buslake.lake.integrity import damage_error
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, all_files
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.transaction import Transaction


@dataclass(frozen=True)
class DeviceWork:
    """One device whose derived tables are to be brought up to date."""

    context: DecodeContext
    rules: Rules
    device: str
    logs: frozenset[str]
    """The ids of its logs that came from this run's input folder."""

    def __str__(self) -> str:
        return f"device {self.device}"


def find_changed_devices(plan: DecodePlan) -> list[DeviceWork]:
    """The input folder's devices whose logs, DBCs or control files changed since they were last derived.

    Devices of other folders have DBCs and control files of their own, and are left alone.
    """
    snapshot = plan.context.lake.snapshot()
    adopted = {device for device, _ in device_tables(snapshot)} - set(snapshot.names(LOGS))
    logs: defaultdict[str, set[str]] = defaultdict(set, {device: set() for device in adopted})
    for path, source in snapshot.items(INPUTS).items():
        if source.owner and path.startswith(f"{plan.context.root.rstrip('/')}/"):
            logs[str(source.counts["device"])].add(source.owner)
    works = [DeviceWork(plan.context, plan.rules, device, frozenset(logs[device])) for device in sorted(logs)]
    return [work for work in works if snapshot.get(DERIVED_FROM, work.device) != _state(work, snapshot)]


def derive_device(work: DeviceWork) -> Counter[str]:
    """Join one device's transfers across logs, then compute its custom messages, events and trips."""
    lake = work.context.lake
    rules = work.rules
    state = _state(work, lake.log.head())
    written: Counter[str] = Counter()
    join_transfers(work.context, work.device, work.logs)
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


def _state(work: DeviceWork, snapshot: Snapshot) -> str:
    """Digest all that a device's derived tables depend on."""
    dates = work.rules.trips and period(work.rules.trips)
    versions = [snapshot.version(name) for name in (LOGS + work.device, ADOPTION.name)]
    return digest(versions, work.context.root, work.rules, dates, work.context.dbcs.digest)
