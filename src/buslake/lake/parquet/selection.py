"""Naming some of a table's rows, so that they can be counted or removed."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from buslake.lake.log.records import DataFile, day_folder_of

Mask = NDArray[np.bool_]

_PLACE = "__buslake_place"


def times_of(rows: pa.Table, column: str = "t", unit: str = "us") -> NDArray[np.int64]:
    return np.asarray(rows[column].cast(pa.timestamp(unit), safe=False).to_numpy().astype(np.int64))


class Period(NamedTuple):
    """The times between two, both included, in a table's time column."""

    column: str
    first: int
    last: int
    unit: str = "us"

    def test(self, rows: pa.Table) -> Mask:
        times = times_of(rows, self.column, self.unit)
        return np.asarray((self.first <= times) & (times <= self.last))


@dataclass(frozen=True)
class DaysBetween:
    """The `YYYY/MM/DD` folders from one to another, both included."""

    first: str
    last: str

    def __contains__(self, folder: object) -> bool:
        return self.first <= str(folder) <= self.last


class Condition(NamedTuple):
    """Any other test of some columns. A file that lacks one of them has no row that meets it."""

    columns: tuple[str, ...]
    test: Callable[[pa.Table], Mask]


def is_in(column: str, values: Collection[object]) -> Condition:
    def test(rows: pa.Table) -> Mask:
        import pyarrow.compute as pc  # slow to import, and no ordinary run needs it

        return np.asarray(pc.is_in(rows[column], pa.array(list(values), rows[column].type)))

    return Condition((column,), test)


def at_places(places: NDArray[np.int64]) -> Condition:
    """The rows with these numbers in their file. It tells apart rows that are alike in every column."""
    return Condition((_PLACE,), lambda rows: np.isin(rows[_PLACE].to_numpy(), places))


@dataclass(frozen=True)
class Rows:
    """The rows that meet all that is given. With nothing given, every row."""

    owners: Container[str] | None = None
    days: Container[str] | None = None
    """Some of the table's `YYYY/MM/DD` folders."""
    period: Period | None = None
    conditions: tuple[Condition, ...] = ()
    files: Container[str] | None = None

    def may_lie_in(self, key: str, span: tuple[int, int] | None) -> bool:
        if self.files is not None and key not in self.files:
            return False
        if self.days is not None and day_folder_of(key) not in self.days:
            return False
        return not (self.period and span) or (self.period.first <= span[1] and span[0] <= self.period.last)

    def tests(self, span: tuple[int, int] | None) -> list[Condition]:
        """What remains to be tested, row by row, in a file whose times have this span."""
        period = self.period
        if period is None or (span and period.first <= span[0] and span[1] <= period.last):
            return list(self.conditions)
        return [Condition((period.column,), period.test), *self.conditions]


class FileSelection:
    """Some selections as they apply to one file."""

    def __init__(self, key: str, file: DataFile, selections: Sequence[Rows]) -> None:
        self.file = file
        self._whole: set[str] = set()
        self._tests: dict[str, list[list[Condition]]] = {}
        owners = {owner for owner, _ in file.parts}
        for rows in selections:
            if rows.may_lie_in(key, file.span):
                chosen = {owner for owner in owners if rows.owners is None or owner in rows.owners}
                if tests := rows.tests(file.span):
                    for owner in chosen:
                        self._tests.setdefault(owner, []).append(tests)
                else:
                    self._whole |= chosen
        self._next_place = 0 if self._tests and _PLACE in self.columns else None

    def __bool__(self) -> bool:
        """Whether the file may hold any selected row."""
        return bool(self._whole or self._tests)

    @property
    def columns(self) -> set[str]:
        """Those that must be read to tell which rows are selected."""
        undecided = (self._tests[owner] for owner in self._tests.keys() - self._whole)
        return {name for choices in undecided for tests in choices for test in tests for name in test.columns}

    @property
    def is_whole_file(self) -> bool:
        return all(owner in self._whole for owner, _ in self.file.parts)

    def mask(self, owner: str, rows: pa.Table) -> Mask:
        """Which of one owner's rows are selected. It must be given all the file's rows, in order."""
        if (start := self._next_place) is not None:
            rows = rows.append_column(_PLACE, pa.array(np.arange(start, start + rows.num_rows)))
            self._next_place = (start + rows.num_rows) % self.file.rows
        selected = np.full(rows.num_rows, owner in self._whole)
        for tests in self._tests.get(owner, []):
            if owner not in self._whole and all(
                set(test.columns) <= set(rows.column_names) for test in tests
            ):
                selected |= np.logical_and.reduce([test.test(rows) for test in tests])
        return selected

    def count(self, read: Callable[[set[str]], Iterator[tuple[str, pa.Table]]]) -> Counter[str]:
        """The selected rows by owner. `read` gives some of the file's columns, and is called only if need be."""
        counts: Counter[str] = Counter()
        if columns := self.columns:
            for owner, rows in read(columns):
                counts[owner] += int(self.mask(owner, rows).sum())
        else:
            for owner, length in self.file.parts:
                counts[owner] += length if owner in self._whole else 0
        return +counts
