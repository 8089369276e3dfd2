"""A new schema needs a decoder and one entry in the registry."""

import numpy as np

from buslake.demo import neutron_wire as wire
from buslake.neutron.schemas import registry
from buslake.neutron.tables import LOGS
from tests.neutron.samples import decoded, rows


def xx00(batch, tables):
    tables.require(0, "name")
    sources = tables.string(0).texts()
    times = batch.times(tables, 1)
    keep = tables.intact
    columns = {"source": sources.filter(keep), "time": times[keep]}
    yield LOGS, int(keep.sum()), columns | batch.origin(tables.rows[keep])


def test_one_entry_turns_raw_messages_into_rows_and_rejects(monkeypatch):
    payloads = [wire.encode("xx00", {0: "valve", 1: np.int64(5)}), wire.encode("xx00", {1: np.int64(6)})]
    assert decoded(*payloads).raw == {"xx00": 2}
    monkeypatch.setitem(registry.DATA_SCHEMAS, "xx00", xx00)
    result = decoded(*payloads)
    assert not result.raw
    assert rows(result, LOGS, "source", "time", "schema_id") == [("valve", 5, "xx00")]
    assert [reject.reason for reject in result.rejects] == ["xx00: the required field name is absent"]
