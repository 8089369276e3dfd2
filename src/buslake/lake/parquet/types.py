"""The Arrow type of each DuckDB type, so that a table's columns are declared once, in SQL's terms."""

from collections.abc import Mapping

import pyarrow as pa

_TYPES = {
    "BIGINT": pa.int64(),
    "BLOB": pa.binary(),
    "BOOLEAN": pa.bool_(),
    "DECIMAL(38,0)": pa.decimal128(38, 0),
    "DOUBLE": pa.float64(),
    "INTEGER": pa.int32(),
    "JSON": pa.json_(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_NS": pa.timestamp("ns"),
    "UBIGINT": pa.uint64(),
    "VARCHAR": pa.string(),
}


def arrow_type(kind: str) -> pa.DataType:
    if kind.endswith("[]"):  # Parquet calls a list's items "element", and a schema should read back unchanged
        return pa.list_(pa.field("element", arrow_type(kind.removesuffix("[]"))))
    return _TYPES[kind]


def arrow_schema(columns: Mapping[str, str]) -> pa.Schema:
    return pa.schema({name: arrow_type(kind) for name, kind in columns.items()})
