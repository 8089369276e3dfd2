"""Custom messages: a function applied to joined or stacked messages, a day at a time."""

from functools import reduce

import msgspec
import numpy as np
import pyarrow as pa

from buslake.can.days import DAY_US, write_by_day
from buslake.can.derived.functions import BUILT_IN, FunctionContext
from buslake.can.derived.series import TIME, DeviceTables, numbers, stack, sweep_with_state, times
from buslake.can.inputs.rules import NEEDED_SIGNALS, CustomMessage, Rules, user_function
from buslake.can.records import ADOPTION, KIND
from buslake.can.takeover import supersede
from buslake.errors import BuslakeError
from buslake.lake.transaction import Transaction


def compute_custom(
    transaction: Transaction, tables: DeviceTables, rules: Rules, custom: CustomMessage
) -> int:
    """Bring one custom message of one device up to date, and return how many rows were written."""
    table = f"{tables.device}/{custom.custom_message_name}"
    own = rules.functions.get(custom.function)
    function = user_function(own) if own else BUILT_IN[custom.function]
    columns = None if own or custom.function == "combine_dtcs" else NEEDED_SIGNALS.get(custom.function)
    sets = custom.sets(set(tables.messages) - {other.custom_message_name for other in rules.custom})
    days = {message: tables.days(message, custom.raster) for messages in sets for message in messages}
    definition = (
        custom,
        rules.geofences if own or custom.function == "custom_geofences" else None,
        rules.code.get(custom.function),
    )
    written = 0

    def chosen(day: int) -> list[str]:
        """Of several `equals` sets, the last one that is complete on this day."""
        if custom.messages_match_type != "equals":
            return [message for message in sets[0] if day in days[message]]
        return next((found for found in reversed(sets) if all(day in days[message] for message in found)), [])

    def compute(day: int, state: bytes, owner: str) -> bytes:
        nonlocal written
        sources = {message: tables.sampled(message, day, custom.raster, columns) for message in chosen(day)}
        rows = _combine(sources, custom)
        if not rows.num_rows:
            return state
        try:
            result = function(
                rows, FunctionContext(tables.device, rules.geofences, msgspec.json.decode(state or b"{}"))
            )
            result = result.select(
                ["t", *(name for name in result.column_names if name not in ("t", "Message"))]
            )
            result = stack([result.set_column(0, "t", result["t"].cast(TIME))])
        except Exception as error:
            raise BuslakeError(
                f"{custom.function} failed for {custom.custom_message_name}: {error!r}"
            ) from error
        write_by_day(transaction, table, custom.custom_message_name, result, owner)
        if transaction.get(ADOPTION, KIND):
            supersede(transaction, table, day * DAY_US, (day + 1) * DAY_US - 1)
        written += result.num_rows
        if not own and custom.function != "delta_distance":
            return b""
        last = rows.slice(rows.num_rows - 1)
        previous = {name: float(numbers(last, name)[0]) for name in last.column_names if name != "Message"}
        return msgspec.json.encode(previous | {"t": int(times(last)[0])})

    def inputs(day: int) -> object:
        return definition, [
            (message, tables.sampled_content(message, day, custom.raster)) for message in chosen(day)
        ]

    sweep_with_state(
        transaction,
        f"custom/{table}",
        table,
        set(filter(chosen, set().union(*days.values()))),
        inputs,
        compute,
    )
    return written


def _combine(sources: dict[str, pa.Table], custom: CustomMessage) -> pa.Table:
    """With a raster, the grid points that all messages have. Without one, all rows in time order."""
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
