"""Rows of `meta.rejects`. Stored like any table's, they commit with the rest and can be dropped."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa

from buslake.lake.log.records import REJECT_COLUMNS, REJECTS
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.parquet.types import arrow_schema
from buslake.lake.transaction import Transaction

_SCHEMA = arrow_schema(REJECT_COLUMNS)


class Reject(NamedTuple):
    """Something that was set aside. `offset` counts bytes in a file and messages in a partition."""

    path: str
    reason: str
    line: int | None = None
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    bytes_lost: int | None = None
    payload: bytes | None = None


def write_rejects(transaction: Transaction, kind: str, rejects: Sequence[tuple[str, Reject]]) -> None:
    """Add rejects, each given with its owner. `transaction.drop(owners, [REJECTS])` takes them out again."""
    if rejects:
        now = datetime.now(UTC).replace(tzinfo=None)
        rows = [{"kind": kind, **reject._asdict(), "rejected_at": now} for _, reject in rejects]
        owners = [(owner, 1) for owner, _ in rejects]
        encoding = Encoding(dictionary=("kind", "path", "topic"))
        transaction.write(REJECTS, kind, pa.Table.from_pylist(rows, _SCHEMA), owners, encoding)
