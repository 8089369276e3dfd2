"""Making a damaged lake consistent. Each source then records what it lost, so that its next run restores that."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from buslake.errors import DamagedLakeError, SettingsError
from buslake.lake.integrity import Fault, damage_error, find_faults
from buslake.lake.lake import Lake
from buslake.lake.log import encoding
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.keys import ASIDE, COMMITS, COPIES, REPLACED, STAGING, commit_key
from buslake.lake.log.records import DataFile, all_files, files_of, table_of
from buslake.lake.log.restart import abandoned_inputs, restart
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.staging import staged_key_of
from buslake.lake.transaction import Transaction
from buslake.lake.upkeep.loss import Loss, RepairReport
from buslake.lake.upkeep.verification import bookkeeping_faults, strays
from buslake.storage.base import Entry, Store


class Repair:
    """Mends a lake in one commit. `is_adoptable` tells another tool's sound files, which stay where they are."""

    def __init__(
        self,
        location: str,
        recorders: Sequence[Callable[[Loss], None]],
        is_adoptable: Callable[[Store, Entry], bool],
        dry_run: bool,
    ) -> None:
        self._lake = Lake(location)  # of its own, since no one else may see a state that has gone back
        self._lake.log.checkpoints.checks_files = True
        self._store = self._lake.store
        self._recorders = recorders
        self._is_adoptable = is_adoptable
        self._dry_run = dry_run
        self._report = RepairReport()

    def run(self) -> RepairReport:
        snapshot, damage = self._lake.log.load()
        if snapshot.number and not damage:
            self._repair_in_place()
        elif damage or self._lake.has_files_of_ours():
            self._report.log_damage = str(damage or "the commit log is gone").partition("; ")[0]
            self._go_back(snapshot)
        else:
            raise SettingsError(
                f"lake: {self._store.root!r} is not a lake: nothing was committed there. Check the path"
            )
        self._report.to_restore = sorted(set(self._report.to_restore))
        self._report.beyond_restoring = sorted(set(self._report.beyond_restoring))
        return self._report

    def _repair_in_place(self) -> None:
        """Repair a lake whose log can be followed to its end. Other writers may be at work."""
        listed = list(self._store.walk())
        snapshot = self._lake.snapshot()
        faults = self._lake.still_faulty(find_faults(self._store, all_files(snapshot), trust_seals=True))
        with self._lake.transaction("repair", snapshot) as transaction:
            self._mend_files(transaction, listed, faults)
            self._report.records_mended = sorted(bookkeeping_faults(self._lake.log, snapshot))
            if self._dry_run:
                return
            transaction.commit()
        _write_both_copies(self._lake.log, snapshot.number, self._report.records_mended)
        if self._report.records_mended:
            self._renew_checkpoints()

    def _go_back(self, sound: Snapshot) -> None:
        """Repair a lake whose log breaks off, by going on from the last state that it gives."""
        snapshot = sound if self._dry_run else restart(self._lake.log)
        faults = find_faults(self._store, all_files(snapshot), trust_seals=True)
        with self._lake.transaction("repair", snapshot) as transaction:
            loss = self._mend_files(transaction, list(self._store.walk()), faults)
            for section, path, record in abandoned_inputs(self._lake.log, sound):
                if record.status != "forgotten":
                    loss.report_input(path)
                else:  # it was forgotten after that state, and stays out
                    transaction.put(section, path, record)
                    loss.withdraw_input(path)
            if self._dry_run:
                return
            transaction.commit(even_if_empty=True)
        self._renew_checkpoints()

    def _renew_checkpoints(self) -> None:
        files = self._lake.log.checkpoints.files
        self._store.each(files.mend, self._lake.log.known.base.files())
        self._lake.renew_checkpoints("repair")

    def _mend_files(self, transaction: Transaction, listed: list[Entry], faults: dict[str, Fault]) -> Loss:
        files = all_files(transaction.snapshot)
        unknown = strays(self._store, listed, files)
        spares = [*unknown, *(entry for entry in listed if entry.key.startswith((STAGING, ASIDE, REPLACED)))]
        found_at = self._put_back(transaction, spares, {key: files[key] for key in faults})
        used = set(found_at.values())
        lost = {}
        for key in sorted(faults.keys() - found_at.keys()):
            if self._take_out(transaction, key, files[key], faults[key]):
                lost[key] = files[key]
        self._report.rows_lost = sum(file.rows for file in lost.values())
        for entry in unknown:
            if entry.key not in used:
                self._clear_stray(transaction, entry)
        replaced = [entry for entry in listed if entry.key.startswith(REPLACED) and entry.key not in used]
        loss = Loss(self._store, transaction, lost, found_at, replaced, self._report)
        for record_losses in self._recorders:
            record_losses(loss)
        return loss

    def _put_back(
        self, transaction: Transaction, spares: list[Entry], files: dict[str, DataFile]
    ) -> dict[str, str]:
        """Bring back the faulty files whose bytes lie elsewhere in the lake, and return where each lay."""
        by_size: defaultdict[int, list[str]] = defaultdict(list)
        for entry in spares:
            by_size[entry.size].append(entry.key)
        found_at = {}
        for key, file in sorted(files.items()):
            # Another tool's file has no digest, so it must have kept its name.
            places = [place for place in by_size[file.size] if file.digest or place.endswith(f"/{key}")]
            # A staged file under another name is a live writer's, even if its bytes are the same.
            places = [
                place for place in places if not place.startswith(STAGING) or place == staged_key_of(key)
            ]
            for place in places:
                if not find_faults(self._store, {place: file}, trust_seals=False):
                    transaction.get(files_of(table_of(key)), key)  # no writer may remove it meanwhile
                    transaction.move_file(place, key)
                    self._report.put_back.append(key)
                    by_size[file.size].remove(place)
                    found_at[key] = place
                    break
        return found_at

    def _take_out(self, transaction: Transaction, key: str, file: DataFile, fault: Fault) -> bool:
        """Remove a faulty file from its table, and tell whether that loses its rows."""
        if fault == "denied":
            raise damage_error(self._store, key, fault)
        transaction.delete(files_of(table_of(key)), key)
        if fault == "missing":
            self._report.missing.append(key)
        elif (
            not file.digest and fault == "altered" and self._is_adoptable(self._store, self._store.stat(key))
        ):
            self._report.foreign.append(key)  # its own tool wrote it anew
            return False
        else:
            transaction.move_file(key, f"{ASIDE}/{transaction.id}/{key}")
            self._report.altered.append(key)
        return True

    def _clear_stray(self, transaction: Transaction, entry: Entry) -> None:
        if self._is_adoptable(self._store, entry):
            self._report.foreign.append(entry.key)
        else:
            transaction.move_file(entry.key, f"{ASIDE}/{transaction.id}/{entry.key}")
            self._report.stray.append(entry.key)


def _write_both_copies(log: CommitLog, head: int, faulty: list[str]) -> None:
    """Write each recent record where it is faulty or, as in format 1, has no second copy."""
    first = min(log.checkpoints.numbers(), default=0)
    copied = set(log.numbers(COPIES, after=first))
    for number in range(first + 1, head + 1):
        keys = [key for key in (commit_key(number, COMMITS), commit_key(number, COPIES)) if key in faulty]
        if number not in copied:
            keys.append(commit_key(number, COPIES))
        with suppress(DamagedLakeError):  # the new checkpoints cover it
            if keys and (commit := log.read(number)):
                for key in keys:
                    log.store.write(key, encoding.encode(commit))
