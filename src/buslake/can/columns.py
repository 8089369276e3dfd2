"""Naming the columns of signals."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from buslake.can.records import RESERVED_COLUMNS


def unique_columns(names: Iterable[str], keep_free: Collection[str] = ()) -> list[str]:
    """Give each signal name a column, adding `_2`, `_3` and so on where the name is reserved or taken.

    Case is ignored, as SQL ignores it. No numbered column takes one of the lower-case names in `keep_free`.
    """
    taken = set(RESERVED_COLUMNS)
    repeats: Counter[str] = Counter()
    columns = []
    for name in names:
        column = base = re.sub(r"\W", "_", name) or "_"
        while column.lower() in taken or (column != base and column.lower() in keep_free):
            repeats[base.lower()] += 1
            column = f"{base}_{repeats[base.lower()] + 1}"
        taken.add(column.lower())
        columns.append(column)
    return columns
