"""Writing the signals that were decoded before they were logged."""

from collections import Counter

import pyarrow as pa

from buslake.can.days import write_by_day
from buslake.lake.transaction import Transaction


def write_groups(
    transaction: Transaction, device: str, stem: str, owner: str, tables: dict[str, pa.Table]
) -> Counter[str]:
    """Write a log's channel groups, and return the rows of each table."""
    for name, table in tables.items():
        write_by_day(transaction, f"{device}/{name}", stem, table, owner)
    return Counter({name: table.num_rows for name, table in tables.items()})
