"""Decoders of what holds until the next message of its kind: al00, ep01, un00, vc00 and df12."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from buslake.neutron.schemas.batch import DecodedRows, MessageBatch
from buslake.neutron.schemas.flatbuffer import FlatTables
from buslake.neutron.tables import ALARMS, CONNECTIONS, LOG_UNITS, SPECTRUM_MAPS, VETO_MASKS, StoredTable

_SEVERITIES = ["NO_ALARM", "MINOR", "MAJOR", "INVALID"]
"""al00 calls the first OK. It gets f142's name, since both end in one column."""
_CONNECTION_STATUSES = (
    "UNKNOWN NEVER_CONNECTED CONNECTED DISCONNECTED DESTROYED CANCELLED FINISHED REMOTE_ERROR"
)
_VETO_BITS = 32


def al00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode al00: a change of a log's alarm."""
    columns = {
        "source": tables.string(0).texts(),
        "time": pa.array(batch.times(tables, 1)),
        "severity": _named(tables, 2, _SEVERITIES, "severity"),
        "message": tables.string(3).texts(),
    }
    yield from _rows(batch, tables, ALARMS, columns)


def ep01(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode ep01: a change of the forwarder's connection to a log's source."""
    tables.require(2, "source_name")
    columns = {
        "time": pa.array(batch.times(tables, 0)),
        "status": _named(tables, 1, _CONNECTION_STATUSES.split(), "status"),
        "source": tables.string(2).texts(),
        "service_id": tables.string(3).texts(),
    }
    yield from _rows(batch, tables, CONNECTIONS, columns)


def un00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode un00: a log's unit, which is empty if it has none."""
    tables.require(0, "source_name")
    columns = {
        "source": tables.string(0).texts(),
        "time": pa.array(batch.times(tables, 1)),
        "unit": tables.string(2).texts(),
    }
    yield from _rows(batch, tables, LOG_UNITS, columns)


def vc00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode vc00: the vetoes that count, and the name of each bit."""
    lists = tables.vector(2, "u4")
    tables.reject(lists.counts > _VETO_BITS, f"there are more than {_VETO_BITS} veto names")
    keep = tables.intact
    strings = lists.all_strings(keep)
    names = pa.array([strings.text(index) for index in range(len(strings.rows))], pa.string())
    columns = {
        "time": pa.array(batch.times(tables, 0)),
        "mask": pa.array(tables.scalar(1, "u4")),
        "names": pa.ListArray.from_arrays(lists.edges(keep).astype(np.int32), names),
    }
    yield from _rows(batch, tables, VETO_MASKS, columns)


def df12(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode df12: a detector-spectrum map outside a run start. Its only time is that of its sending."""
    spectra, detectors = tables.vector(0, "i4"), tables.vector(1, "i4")
    tables.reject(spectra.counts != detectors.counts, "spectrum and detector_id differ in length")
    keep = tables.intact
    columns = {
        name: pa.ListArray.from_arrays(vectors.edges(keep).astype(np.int32), vectors.joined(keep))
        for name, vectors in (("spectra", spectra), ("detectors", detectors))
    }
    columns |= {"time": pa.array(batch.sent(tables.rows)), "entries": pa.array(spectra.counts)}
    yield from _rows(batch, tables, SPECTRUM_MAPS, columns)


def _named(tables: FlatTables, slot: int, names: list[str], field: str) -> pa.Array:
    codes = tables.scalar(slot, "u2")
    tables.reject(codes >= len(names), f"the {field} is none that the schema has")
    return pa.array(names).take(codes.clip(max=len(names) - 1))


def _rows(
    batch: MessageBatch, tables: FlatTables, table: StoredTable, columns: Mapping[str, pa.Array]
) -> DecodedRows:
    """Yield a row per intact message, from columns that have an entry for every message."""
    keep = tables.intact
    kept = {name: column.filter(keep) for name, column in columns.items()}
    yield table, int(keep.sum()), kept | batch.origin(tables.rows[keep])
