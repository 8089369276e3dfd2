"""Sorts a batch of messages by schema. Each ends as rows, as a run command, kept raw, or as a reject."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from buslake.lake.rejects import Reject
from buslake.neutron.records import StopRecord
from buslake.neutron.rows import Columns, from_columns
from buslake.neutron.schemas import events, histograms, logs
from buslake.neutron.schemas import run_control as control
from buslake.neutron.schemas.batch import MessageBatch
from buslake.neutron.schemas.flatbuffer import Tables
from buslake.neutron.schemas.run_control import RunStart
from buslake.neutron.tables import RAW_MESSAGES, StoredTable

_DATA: dict[str, Callable[[MessageBatch, Tables], events.DecodedRows]] = {
    "ev42": events.ev42,
    "ev44": events.ev44,
    "pu00": events.pu00,
    "f142": logs.f142,
    "f144": logs.f144,
    "tdct": logs.tdct,
    "hs00": histograms.hs00,
    "hs01": histograms.hs01,
}
_COMMANDS: dict[str, Callable[[MessageBatch, Tables], Iterator[RunStart | StopRecord]]] = {
    "pl72": control.pl72,
    "6s4t": control.run_stop,
}


@dataclass
class DecodedBatch:
    rows: list[tuple[StoredTable, pa.Table]] = field(default_factory=list)
    commands: list[RunStart | StopRecord] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    raw: Counter[str] = field(default_factory=Counter)
    """How many messages of each other schema were kept as they are."""

    def of(self, table: StoredTable) -> list[pa.Table]:
        return [rows for stored, rows in self.rows if stored is table]


def decode(batch: MessageBatch, constants: Columns) -> DecodedBatch:
    """`constants` are given to every row whose table has those columns."""
    contents = DecodedBatch()
    roots, ids = batch.payloads.roots()
    for number in np.unique(ids[roots.sound]).tolist():
        tables, name = roots.where(roots.sound & (ids == number)), number.to_bytes(4, "little")
        if not name.isalnum():
            tables.refuse(True, "bytes 4 to 7 are no schema id")
        elif (schema_id := name.decode()) in _COMMANDS:
            contents.commands += _COMMANDS[schema_id](batch, tables)
        else:
            if schema_id not in _DATA:
                contents.raw[schema_id] = len(tables.rows)
            for table, count, columns in _DATA.get(schema_id, _raw)(batch, tables):
                if count:
                    columns = {**columns, **constants, "schema_id": schema_id}
                    contents.rows.append((table, from_columns(table, count, columns)))
    for row, fault in sorted(batch.payloads.faults.items()):
        message = batch.messages[row]
        topic, payload = str(message.topic()), message.value() or b""
        reason = f"{payload[4:8].decode()}: {fault}" if len(payload) > 7 and payload[4:8].isalnum() else fault
        place = (topic, message.partition(), message.offset())
        contents.rejects.append(Reject(topic, reason, None, *place, len(payload), payload))
    return contents


def _raw(batch: MessageBatch, tables: Tables) -> events.DecodedRows:
    payloads = pa.array([batch.messages[row].value() for row in tables.rows.tolist()], pa.binary())
    columns = {"sent_at": batch.sent(tables.rows), "payload": payloads}
    yield RAW_MESSAGES, len(payloads), columns | batch.origin(tables.rows)
