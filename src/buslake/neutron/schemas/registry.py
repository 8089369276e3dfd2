"""Decodes each message by its schema: into rows, a run command, a raw row, or a reject.

To add a schema, write its decoder in a module of this package, and list it in DATA_SCHEMAS.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from buslake.lake.rejects import Reject
from buslake.neutron.rows import Columns, from_columns
from buslake.neutron.schemas import arrays, events, histograms, logs, run_control, states
from buslake.neutron.schemas.batch import DecodedRows, MessageBatch
from buslake.neutron.schemas.flatbuffer import FlatTables
from buslake.neutron.schemas.run_control import RunCommand
from buslake.neutron.tables import RAW_MESSAGES, StoredTable

DATA_SCHEMAS: dict[str, Callable[[MessageBatch, FlatTables], DecodedRows]] = {
    "ev42": events.ev42,
    "ev44": events.ev44,
    "pu00": events.pu00,
    "f142": logs.f142,
    "f144": logs.f144,
    "se00": logs.se00,
    "tdct": logs.tdct,
    "hs00": histograms.hs00,
    "hs01": histograms.hs01,
    "da00": arrays.da00,
    "ad00": arrays.ad00,
    "al00": states.al00,
    "ep01": states.ep01,
    "un00": states.un00,
    "vc00": states.vc00,
    "df12": states.df12,
}
COMMAND_SCHEMAS: dict[str, Callable[[MessageBatch, FlatTables], Iterator[RunCommand]]] = {
    "pl72": run_control.pl72,
    "6s4t": run_control.run_stop,
}


@dataclass
class DecodedBatch:
    """What became of the messages of one batch."""

    rows: list[tuple[StoredTable, pa.Table]] = field(default_factory=list)
    commands: list[RunCommand] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    raw: Counter[str] = field(default_factory=Counter)
    """How many messages of each other schema were kept as they are."""
    tombstones: int = 0
    """Messages with no value, which ask a compacted topic to drop a key."""

    def of(self, table: StoredTable) -> list[pa.Table]:
        return [rows for stored, rows in self.rows if stored is table]


def decode(batch: MessageBatch, constants: Columns) -> DecodedBatch:
    """Decode a batch, one schema at a time. `constants` are given to every row whose table has them."""
    decoded = DecodedBatch()
    roots, ids = batch.payloads.roots()
    for number in np.unique(ids[roots.intact]).tolist():
        tables = roots.where(roots.intact & (ids == number))
        id_bytes = number.to_bytes(4, "little")
        if not id_bytes.isalnum():
            tables.reject(True, "bytes 4 to 7 are no schema id")
            continue
        schema_id = id_bytes.decode()
        if schema_id in COMMAND_SCHEMAS:
            decoded.commands += COMMAND_SCHEMAS[schema_id](batch, tables)
            continue
        if schema_id not in DATA_SCHEMAS:
            decoded.raw[schema_id] = len(tables.rows)
        for table, count, columns in DATA_SCHEMAS.get(schema_id, _keep_raw)(batch, tables):
            if count:
                columns = {**columns, **constants, "schema_id": schema_id}
                decoded.rows.append((table, from_columns(table, count, columns)))
    for row, fault in sorted(batch.payloads.faults.items()):
        if batch.messages[row].value() is None:
            decoded.tombstones += 1
        else:
            decoded.rejects.append(_reject(batch.messages[row], fault))
    return decoded


def _reject(message: Message, fault: str) -> Reject:
    """A faulty message as a reject. The reason begins with its schema id, if it has one."""
    topic = str(message.topic())
    payload = message.value() or b""
    id_bytes = payload[4:8]
    reason = f"{id_bytes.decode()}: {fault}" if len(id_bytes) == 4 and id_bytes.isalnum() else fault
    return Reject(topic, reason, None, topic, message.partition(), message.offset(), len(payload), payload)


def _keep_raw(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    payloads = pa.array([batch.messages[row].value() for row in tables.rows.tolist()], pa.binary())
    columns = {"sent_at": batch.sent(tables.rows), "payload": payloads}
    yield RAW_MESSAGES, len(payloads), columns | batch.origin(tables.rows)
