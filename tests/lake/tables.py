"""A job that is as small as can be."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq

from buslake.lake.log.records import InputRecord, sources_of
from buslake.lake.parquet.arrow_writer import Encoding

TABLE = "AABBCCDD/CAN1_Demo"
VALUES = "select v from tbl_aabbccdd_can1_demo order by v"
INPUTS = sources_of("can")


def stage(transaction, table=TABLE, column="v", **owners):
    values = [value for part in owners.values() for value in part]
    rows = pa.table({"t": [datetime(2024, 5, 1)] * len(values), column: values})
    parts = [(owner, len(part)) for owner, part in owners.items()]
    transaction.write(table, "2024/05/01/part", rows, parts, Encoding(time_column="t"))
    for owner in owners:
        transaction.put(INPUTS, owner, InputRecord(1, transaction.id, "loaded", owner))


def load(lake, **options):
    with lake.transaction("test") as transaction:
        stage(transaction, **options)
        transaction.commit()


def listed(folder):
    files = [
        path
        for path in folder.glob("**/CAN1_Demo/**/*.parquet")
        if path.relative_to(folder).parts[0] != "_aside"
    ]
    return sorted((v,) for path in files for v in pq.read_table(path)["v"].to_pylist())
