"""Derived tables follow their inputs, however and whenever those arrive."""

import random

from tests.can.builders import DEVICE, decode, put, tables_by_listing, tables_by_sql
from tests.can.derived.journeys import RULES
from tests.can.rules import DBC, event, heats
from tests.support import sql


def test_rows_do_not_depend_on_batches_workers_or_the_order_of_arrival(decoded, tmp_path):
    lake, _, logs, seed = decoded
    expected = tables_by_sql(lake)
    assert sql(lake, "select sum(joined_transfers) > 0, sum(broken_transfers) from meta.sources") == [
        (True, 0)
    ]
    for size, workers in ((1, 4), (3, 1)):
        selection = {"config": {"batch_size": {"min": 1, "max": size}}, "files": [DEVICE]}
        decode(
            put(tmp_path / "all", RULES | logs | {"backlog.json": selection}),
            tmp_path / f"by-{size}",
            workers=workers,
        )
        assert tables_by_sql(tmp_path / f"by-{size}") == expected
    put(tmp_path / "drip", RULES)
    for key in random.Random(seed).sample(sorted(logs), len(logs)):
        decode(put(tmp_path / "drip", {key: logs[key][:-500]}), tmp_path / "one-by-one")
        decode(put(tmp_path / "drip", {key: logs[key]}), tmp_path / "one-by-one")
    assert tables_by_sql(tmp_path / "one-by-one") == tables_by_listing(tmp_path / "one-by-one") == expected


def test_a_changed_control_file_or_dbc_is_applied_to_old_days(folder, lake):
    decode(put(folder, {"a.dbc": DBC, "a.MF4": heats([0, 12, 0])}), lake)
    values = "select SignalValue from tbl_aggregations_events order by t"
    assert decode(put(folder, {"events.json": {"events": [event()]}}), lake).logs_decoded == 0
    assert sql(lake, values) == [(12,), (0,)]
    assert decode(folder, lake).derived == {}
    decode(put(folder, {"a.dbc": DBC.replace("0|8@1+ (1,0)", "0|8@1+ (2,0)")}), lake)
    assert sql(lake, values) == [(24,), (0,)]
    decode(put(folder, {"events.json": {"events": [event(upper_threshold=50)]}}), lake)
    assert sql(lake, "from meta.tables where name = 'tbl_aggregations_events'") == []
