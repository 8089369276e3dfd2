"""Writing the signals that a log holds already decoded."""

import re
from collections import Counter
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from buslake.can.backlog.group_names import Naming, kind_of
from buslake.can.columns import GROUP_TABLES, Channel, Column, GroupTable
from buslake.can.days import write_by_day
from buslake.can.records import SIGNALS, device_tables
from buslake.errors import ConflictError
from buslake.lake.log.records import files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.transaction import Transaction

_OF_A_MESSAGE = re.compile(r"(CAN|LIN)(\d+)_(.+)", re.IGNORECASE)
_decoded: dict[str, dict[str, GroupTable]] = {}
"""The records of all tables at one version, which the logs of a run share."""


def write_groups(
    transaction: Transaction,
    device: str,
    stem: str,
    owner: str,
    tables: dict[str, pa.Table],
    notices: list[str] | None = None,
) -> Counter[str]:
    """Write each group to its table, and count the rows by table. Names that had to differ go to `notices`."""
    rows: Counter[str] = Counter()
    if not tables:
        return rows
    naming = _settle_names(transaction, {key: table.schema for key, table in tables.items()})
    for key, (name, columns) in naming.places.items():
        table = pa.table(tables[key].columns, names=["t", *columns])
        write_by_day(transaction, f"{device}/{name}", stem, table, owner)
        rows[name] += table.num_rows
    if notices is not None:
        notices += dict.fromkeys(naming.notices)
    return rows


def _settle_names(batch: Transaction, schemas: dict[str, pa.Schema]) -> Naming:
    """New names are committed at once and apart from the rows.

    So batches that run side by side agree on them, and only this small step is done again when two meet.
    """
    naming = Naming(_known(batch.snapshot), schemas, lambda _: {})
    while naming.changed:
        with suppress(ConflictError), batch.beside() as transaction:
            transaction.depend_on(GROUP_TABLES)
            naming = Naming(_known(transaction.snapshot), schemas, partial(_inherited, transaction))
            for key, table in naming.changed.items():
                transaction.put(GROUP_TABLES, key, table)
            transaction.commit()
            break
    return naming


def _known(snapshot: Snapshot) -> dict[str, GroupTable]:
    version = snapshot.version(GROUP_TABLES.name)
    if (tables := _decoded.get(version)) is None:
        tables = snapshot.items(GROUP_TABLES)
        _decoded.clear()
        _decoded[version] = tables
    return tables


def _inherited(transaction: Transaction, name: str) -> dict[str, Column] | None:
    """The columns that a table got before tables had records, or None if a DBC's message has that name."""
    snapshot = transaction.snapshot
    if parts := _OF_A_MESSAGE.fullmatch(name.lower()):
        buses = (parts[1], parts[1] + parts[2])
        for row in (row for rows in snapshot.items(SIGNALS).values() for row in rows):
            if row["bus"].lower() in buses and (row.get("table_name") or row["message"]).lower() == parts[3]:
                return None
    folders = (
        f"{device}/{table}" for device, table in device_tables(snapshot) if table.lower() == name.lower()
    )
    samples = {
        file.schema: key for folder in folders for key, file in snapshot.items(files_of(folder)).items()
    }
    columns: dict[str, tuple[str, Column]] = {}
    for key in samples.values():
        with suppress(FileNotFoundError, pa.ArrowInvalid), transaction.store.open(key) as stream:
            for field in list(pq.read_schema(stream))[1:]:
                columns.setdefault(field.name.lower(), (field.name, Column(Channel(""), kind_of(field.type))))
    return dict(columns.values())
