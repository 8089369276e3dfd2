"""What a repair tells the sources, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

from buslake.errors import BuslakeError
from buslake.lake.log.records import DataFile, day_folder_of, files_of, table_of
from buslake.lake.log.snapshot import Section
from buslake.storage import open_parent
from buslake.storage.base import Entry, Store

if TYPE_CHECKING:
    import pyarrow as pa

    from buslake.lake.transaction import Transaction


T = TypeVar("T")


@dataclass
class RepairReport:
    """What a repair found and did. Files are given by their keys."""

    log_damage: str = ""
    """Why the commit log had to go back to an earlier state, if it had to."""
    records_mended: list[str] = field(default_factory=list)
    put_back: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    altered: list[str] = field(default_factory=list)
    stray: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Sound files of another tool that are not yet taken over."""
    rows_lost: int = 0
    to_restore: list[str] = field(default_factory=list)
    """The inputs that the next runs will read again."""
    beyond_restoring: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Loss:
    """What a source is told of a repair. It edits its records in the transaction, and reports in `report`."""

    store: Store
    transaction: Transaction
    files: Mapping[str, DataFile]
    """The files that have just been taken out of their tables."""
    found_at: Mapping[str, str]
    """Where the files that are being put back still lie."""
    replaced: Sequence[Entry]
    """The files in REPLACED that this repair has no other use for."""
    report: RepairReport
    _records: dict[str, Any] = field(default_factory=dict)

    def records(self, section: Section[T]) -> dict[str, T]:
        """All records of a section as they were before the repair. They are decoded only once."""
        if section.name not in self._records:
            self._records[section.name] = self.transaction.snapshot.items(section)
        return cast(dict[str, T], self._records[section.name])

    def owners(self, table: Callable[[str], bool]) -> set[str]:
        """The owners of the rows that were lost from some tables."""
        return {owner for key, file in self.files.items() if table(table_of(key)) for owner, _ in file.parts}

    def surviving(
        self, table: str, columns: set[str], owner: str | None, days: Container[str] | None = None
    ) -> Iterator[pa.Table]:
        """Some columns of the rows that a table still has: those of one owner or all, in some day folders or all."""
        from buslake.lake.copying import read_columns

        for key, file in self.transaction.snapshot.items(files_of(table)).items():
            if key not in self.files and (days is None or day_folder_of(key) in days):
                slices = read_columns(self.store, self.found_at.get(key, key), file, columns)
                yield from (rows for its_owner, rows in slices if owner in (None, its_owner))

    def report_input(self, path: str, *copies: str, is_needed: bool = True) -> None:
        """Report an input that has to be read again, according to whether it or a copy is still there.

        It is not needed if only its line in `meta.rejects` was lost.
        """
        reasons = []
        for location in (path, *copies):
            try:
                store, key = open_parent(location)
                store.stat(key)
            except (FileNotFoundError, NotADirectoryError):
                reasons.append("the input is gone")
            except (BuslakeError, OSError) as error:
                reasons.append(f"the input cannot be reached from here: {error}")
            else:
                self.report.to_restore.append(location)
                return
        if is_needed:
            self.report.beyond_restoring.append(f"{path}: {reasons[0]}")

    def withdraw_input(self, path: str) -> None:
        """Take an input out of the report again, since it is not to be restored."""
        self.report.to_restore = [line for line in self.report.to_restore if line != path]
        self.report.beyond_restoring = [
            line for line in self.report.beyond_restoring if not line.startswith(f"{path}: ")
        ]
