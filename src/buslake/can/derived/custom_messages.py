"""Custom messages: a function applied to joined or stacked messages, a day at a time."""

import sys
from functools import reduce
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from buslake.can.days import write_by_day
from buslake.can.derived import chunks
from buslake.can.derived.chunks import TIME, gathered, numbers, side_by_side, stack, times
from buslake.can.derived.functions import FunctionContext
from buslake.can.derived.series import DeviceTables, sweep_with_state
from buslake.can.inputs.rules import CustomMessage, Rules, import_function
from buslake.can.records import ADOPTION, KIND
from buslake.can.vendor_rows import supersede
from buslake.errors import BuslakeError
from buslake.lake.transaction import Transaction


def compute_custom(
    transaction: Transaction, tables: DeviceTables, rules: Rules, custom: CustomMessage
) -> int:
    """Bring one custom message of one device up to date, and return how many rows were written."""
    days = _CustomDays(transaction, tables, rules, custom)
    sweep_with_state(
        transaction, f"custom/{days.table}", days.table, days.with_inputs(), days.inputs, days.compute
    )
    return days.rows_written


class _CustomDays:
    """Computes the days of one custom message of one device."""

    def __init__(
        self, transaction: Transaction, tables: DeviceTables, rules: Rules, custom: CustomMessage
    ) -> None:
        self.table = f"{tables.device}/{custom.custom_message_name}"
        self.rows_written = 0
        self._transaction = transaction
        self._tables = tables
        self._rules = rules
        self._custom = custom
        self._function = rules.function_of(custom)
        self._apply = import_function(self._function.path)
        self._sets = custom.sets(set(tables.messages) - {other.custom_message_name for other in rules.custom})
        self._days = {
            message: tables.days(message, custom.raster) for messages in self._sets for message in messages
        }

    def with_inputs(self) -> set[int]:
        """Find the days that have the messages it takes."""
        days = {day for found in self._days.values() for day in found}
        return {day for day in days if self._messages_on(day)}

    def inputs(self, day: int) -> object:
        """Describe all that a day's rows depend on. A digest of this is stored, so it must keep its form."""
        geofences = self._rules.geofences if self._function.uses_geofences else None
        definition = (self._custom, geofences, self._rules.code.get(self._custom.function))
        contents = [
            (message, self._tables.sampled_content(message, day, self._custom.raster))
            for message in self._messages_on(day)
        ]
        return definition, contents

    def compute(self, day: int, state: bytes, owner: str) -> bytes:
        """Write a day's rows, and return the state for the next day."""
        columns = None if self._function.keeps_inputs else self._function.needs
        messages = self._messages_on(day)
        streams = [self._tables.sampled(message, day, self._custom.raster, columns) for message in messages]
        inputs = (
            _combine(dict(zip(messages, rows, strict=True)), self._custom) for rows in side_by_side(streams)
        )
        previous = before = msgspec.json.decode(state or b"{}")

        def apply(rows: pa.Table) -> pa.Table:
            nonlocal previous
            result = self._call(rows, previous)
            previous = _last_row(rows)
            return result

        results = map(apply, gathered(inputs, sys.maxsize if self._function.needs_whole_day else 0))
        for result in gathered(results, chunks.WRITTEN_BYTES):
            write_by_day(self._transaction, self.table, self._custom.custom_message_name, result, owner)
            self.rows_written += result.num_rows
            if result.num_rows and self._transaction.get(ADOPTION, KIND):
                supersede(self._transaction, self.table, result, self._custom.raster)
        if previous is before:  # there were no rows
            return state
        return msgspec.json.encode(previous) if self._function.has_state else b""

    def _messages_on(self, day: int) -> list[str]:
        """Choose a day's input messages. Of several `equals` sets, the last one that is complete counts."""
        if self._custom.messages_match_type != "equals":
            return [message for message in self._sets[0] if day in self._days[message]]
        for messages in reversed(self._sets):
            if all(day in self._days[message] for message in messages):
                return messages
        return []

    def _call(self, rows: pa.Table, previous: dict[str, Any]) -> pa.Table:
        """Apply the function, and put its result in time order with `t` first."""
        try:
            context = FunctionContext(self._tables.device, self._rules.geofences, previous)
            result = self._apply(rows, context)
            result = result.select(
                ["t", *(name for name in result.column_names if name not in ("t", "Message"))]
            )
            return stack([result.set_column(0, "t", result["t"].cast(TIME))])
        except Exception as error:
            raise BuslakeError(
                f"{self._custom.function} failed for {self._custom.custom_message_name}: {error!r}"
            ) from error


def _last_row(rows: pa.Table) -> dict[str, Any]:
    last = rows.slice(rows.num_rows - 1)
    values = {name: float(numbers(last, name)[0]) for name in last.column_names if name != "Message"}
    return values | {"t": int(times(last)[0])}


def _combine(sources: dict[str, pa.Table], custom: CustomMessage) -> pa.Table:
    """Make one table of several messages.

    With a raster it has the grid points that all of them have, and without one all their rows in time
    order.
    """
    if custom.prefix:
        sources = {
            m: rows.rename_columns(["t", *(f"{m}_{c}" for c in rows.column_names[1:])])
            for m, rows in sources.items()
        }
    names = pa.array(list(sources))

    def labelled(rows: pa.Table, index: int) -> pa.Table:
        return rows.append_column(
            "Message", pa.DictionaryArray.from_arrays(np.full(rows.num_rows, index, np.int32), names)
        )

    # `Message` is the vendor's name for the source of a row, so a signal of that name gives way.
    sources = {
        m: rows.rename_columns([f"{m}_{c}" if c == "Message" else c for c in rows.column_names])
        for m, rows in sources.items()
    }
    if not custom.raster:
        return stack([labelled(rows, index) for index, rows in enumerate(sources.values())])
    grid = reduce(lambda a, b: np.intersect1d(a, b, assume_unique=True), map(times, sources.values()))
    columns = {"t": ("t", pa.array(grid, TIME))}
    for message, rows in sources.items():
        rows = rows.take(np.searchsorted(times(rows), grid))
        for name in rows.column_names[1:]:
            unique = f"{message}_{name}" if name.lower() in columns else name
            columns[unique.lower()] = (unique, rows[name])
    return labelled(pa.table(dict(columns.values())), 0)
