"""Making a damaged lake consistent. What was lost is the sources' to mark, so that their next runs restore it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from buslake.errors import DamagedLakeError
from buslake.lake.integrity import Fault, find_faults
from buslake.lake.lake import Lake
from buslake.lake.log import encoding
from buslake.lake.log.keys import ASIDE, COMMITS, COPIES, REPLACED, number_in
from buslake.lake.log.records import UNIQUE_ENDING, DataFile, all_files, files_of, table_of
from buslake.lake.log.restart import abandoned_inputs, restart
from buslake.lake.staging import staged_key
from buslake.lake.transaction import Transaction
from buslake.lake.upkeep.loss import Loss, RepairReport
from buslake.lake.upkeep.verification import bookkeeping_faults, strays
from buslake.storage.base import Entry, Store


def repair(
    lake: Lake,
    sources: Sequence[Callable[[Loss], None]],
    is_adoptable: Callable[[Store, Entry], bool],
    dry_run: bool,
) -> RepairReport:
    """Mend the lake in one commit. `is_adoptable` tells another tool's sound files, which stay where they are."""
    report = RepairReport()
    snapshot, damage = lake.log.load()
    if damage or not snapshot.number:
        report.log_damage = str(damage or "the commit log is gone").removesuffix("; run buslake repair")
        lake = Lake(lake.store.root)  # until the new checkpoint is written, no one else may see this state
        snapshot = lake.log.load().snapshot if dry_run else restart(lake.log)
    listed = list(lake.store.walk())
    if not report.log_damage:
        snapshot = lake.snapshot()
    with lake.transaction("repair", snapshot) as transaction:
        files = all_files(snapshot)
        faults = find_faults(lake.store, files, trust_seals=True)
        if not report.log_damage:
            faults = lake.still_faulty(faults)
        found_at = _put_back(
            lake.store, transaction, listed, {key: files[key] for key in faults}, faults, report
        )
        lost = {key: files[key] for key in faults if key not in found_at}
        _take_out(lake.store, transaction, lost, faults, is_adoptable, report)
        for entry in strays(lake.store, listed, files):
            if is_adoptable(lake.store, entry):
                report.foreign.append(entry.key)
            else:
                transaction.move_file(entry.key, f"{ASIDE}/{transaction.id}/{entry.key}")
                report.stray.append(entry.key)
        replaced = [
            entry for entry in listed if entry.key.startswith(REPLACED) and entry.key not in found_at.values()
        ]
        loss = Loss(lake.store, transaction, lost, found_at, replaced, report)
        for mark_lost in sources:
            mark_lost(loss)
        if report.log_damage:
            for path in abandoned_inputs(lake.log, snapshot):
                loss.report_input(path)
        if not dry_run:
            transaction.commit(even_if_empty=bool(report.log_damage))
    if not report.log_damage:
        report.records_mended = sorted(bookkeeping_faults(lake.log, snapshot))
    if not dry_run and (report.log_damage or report.records_mended):
        _mend_bookkeeping(lake, report.records_mended)
    report.to_restore = sorted(set(report.to_restore))
    report.beyond_restoring = sorted(set(report.beyond_restoring))
    return report


def _put_back(
    store: Store,
    transaction: Transaction,
    listed: Sequence[Entry],
    files: Mapping[str, DataFile],
    faults: Mapping[str, Fault],
    report: RepairReport,
) -> dict[str, str]:
    """Bring back the missing files that lie elsewhere in the lake, and return where they lay."""
    aside = {entry.key.split("/", 2)[-1]: entry.key for entry in listed if entry.key.startswith(f"{ASIDE}/")}
    keys = {entry.key for entry in listed}
    found_at = {}
    for key in sorted(key for key in files if faults[key] == "missing"):
        ending = UNIQUE_ENDING.search(key)
        places = [staged_key(ending[1]) if ending else f"{REPLACED}/{key}", aside.get(key, "")]
        for place in keys.intersection(places):
            if not find_faults(store, {place: files[key]}, trust_seals=False):
                transaction.get(files_of(table_of(key)), key)  # no writer may remove it meanwhile
                transaction.move_file(place, key)
                report.put_back.append(key)
                found_at[key] = place
                break
    return found_at


def _take_out(
    store: Store,
    transaction: Transaction,
    lost: dict[str, DataFile],
    faults: Mapping[str, Fault],
    is_adoptable: Callable[[Store, Entry], bool],
    report: RepairReport,
) -> None:
    """Remove files from their tables. One that its own tool wrote anew is no loss, and leaves `lost`."""
    for key, file in sorted(lost.items()):
        transaction.delete(files_of(table_of(key)), key)
        if faults[key] == "missing":
            report.missing.append(key)
        elif not file.digest and is_adoptable(store, store.stat(key)):
            del lost[key]
            report.foreign.append(key)
        else:
            transaction.move_file(key, f"{ASIDE}/{transaction.id}/{key}")
            report.altered.append(key)
    report.rows_lost = sum(file.rows for file in lost.values())


def _mend_bookkeeping(lake: Lake, faulty: Sequence[str]) -> None:
    """Write faulty records again from their copies, and then two checkpoints that need no earlier record."""
    log = lake.log
    for key in faulty:
        if key.startswith((COMMITS, COPIES)):
            with suppress(DamagedLakeError):
                if commit := log.read(number_in(key)):
                    log.store.write(key, encoding.encode(commit))
    lake.renew_checkpoints("repair")
