"""The Arrow form of the columns in `layout`, and how they are stored."""

from collections.abc import Mapping

import pyarrow as pa

from buslake.lake.parquet.arrow_writer import Encoding
from buslake.mqtt.columns import TIMES

ARROW_TYPES = {
    "BOOLEAN": pa.bool_(),
    "BIGINT": pa.int64(),
    "DECIMAL(38,0)": pa.decimal128(38, 0),
    "DOUBLE": pa.float64(),
    "TIMESTAMP": pa.timestamp("us"),
    "VARCHAR": pa.string(),
    "VARCHAR[]": pa.list_(pa.field("element", pa.string())),
    "JSON": pa.json_(),
}


def schema_of(columns: Mapping[str, str]) -> pa.Schema:
    return pa.schema({name: ARROW_TYPES[kind] for name, kind in columns.items()})


def encoding_of(schema: pa.Schema) -> Encoding:
    """For `mqtt.messages` and the typed tables."""
    return Encoding(
        dictionary=tuple(c.name for c in schema if c.type == pa.string() and c.name != "raw"),
        special=dict.fromkeys(("line", *TIMES), "DELTA_BINARY_PACKED"),
        statistics=("file", "trial_id", "line", *TIMES),
    )
