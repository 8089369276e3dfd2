"""Writing rows that are already columns as a file per day."""

import numpy as np
import pyarrow as pa

from buslake.can.records import DAY_US, day_folder
from buslake.lake.parquet import Encoding
from buslake.lake.transaction import Transaction


def write_by_day(transaction: Transaction, table: str, stem: str, rows: pa.Table, owner: str) -> None:
    """`rows` start with `t`, and are sorted by it."""
    days = np.asarray(rows["t"].cast(pa.int64())) // DAY_US
    encoding = Encoding(tuple(rows.column_names[1:]), {"t": "DELTA_BINARY_PACKED"}, time_column="t")
    start = 0
    for end in [*(np.flatnonzero(np.diff(days)) + 1).tolist(), len(days)] if len(days) else ():
        transaction.write(table, f"{day_folder(int(days[start]))}/{stem}", rows[start:end], owner, encoding)
        start = end
