"""`format-1` is a lake as version 0.1.0 wrote it. Never regenerate it: every release must open it whole."""

import shutil
from pathlib import Path

import pytest

import buslake
from buslake.demo.trial import write_trial
from buslake.jobs import ingest
from buslake.jobs.runner import Runner
from buslake.mqtt.settings import IngestSettings
from tests.can.builders import DEVICE, SPEED_DBC, at, decode, put, speeds
from tests.can.rules import event
from tests.support import cli, sql

RULE = event(
    messages_filtered_list=[["CAN1_Speed"]], trigger_signals=["Kph"], lower_threshold=1, upper_threshold=3
)
INPUT = {
    "a.dbc": SPEED_DBC,
    "events.json": {"events": [RULE]},
    "1.MF4": speeds([1, 2]),
    "2.MF4": speeds([3], split=2),
    "empty.MF4": b"",
}


@pytest.fixture
def lake(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "lake")


def test_its_rows_are_all_there(lake):
    cli("verify", lake)
    assert sql(lake, f"select t, Kph from tbl_{DEVICE}_can1_speed order by t") == [
        (at(n), n) for n in (1, 2, 3)
    ]
    assert sql(lake, "select t, EventType from tbl_aggregations_events") == [(at(3), "Start")]
    assert sql(lake, "select reason from meta.rejects") == [("the file is empty",)]
    assert sql(lake, "select messages, (select count(*) from mqtt.messages) from mqtt.trials") == [(12, 13)]
    assert sql(lake, "select run_name, count(*) from neutron.events where not is_monitor group by 1") == [
        ("1001", 30)
    ]
    assert sql(lake, "select count(*) from neutron.pixels where x is not null and not is_monitor") == [(4,)]
    with buslake.connect(lake) as connection:
        for (name,) in connection.sql("select name from meta.tables").fetchall():
            connection.sql(f"from {name}").fetchall()


def test_it_still_knows_its_inputs(lake, tmp_path):
    summary = decode(put(tmp_path / "logs", INPUT | {"2.MF4": speeds([3, 4], split=2)}), lake)
    assert (summary.duplicates, summary.logs_decoded) == (0, 2)  # its decoder is an older one
    assert sql(lake, "select Kph from can.can1_speed order by t") == [(1,), (2,), (3,), (4,)]
    assert sql(lake, "select count(*) from tbl_aggregations_events") == [(1,)]
    ingest.run(IngestSettings(paths=[write_trial(tmp_path / "trials", 12, agents=1)], lake=lake), Runner())
    assert sql(lake, "select count(*) from mqtt.messages") == [(13,)]


def test_it_can_be_repaired_and_can_forget(lake):
    cli("forget", lake, "--run", "1001", "--yes")
    next(lake.glob("mqtt/trials/*")).unlink()
    assert "the input is gone" in cli("repair", lake, status=1).stdout
    cli("verify", lake)
    counts = [
        sql(lake, f"select count(*) from {name}")
        for name in ("neutron.events", "mqtt.messages", "can.can1_speed")
    ]
    assert counts == [[(0,)], [(13,)], [(3,)]]


@pytest.mark.parametrize("upgrade", ["repair", "a commit"])
def test_after_the_upgrade_the_loss_of_an_old_record_costs_nothing(lake, tmp_path, upgrade):
    if upgrade == "repair":
        cli("repair", lake)
    else:
        decode(put(tmp_path / "logs", {"a.dbc": SPEED_DBC, "9.MF4": speeds([9], split=9)}), lake)
    (lake / "_lake/log/0000000/0000000009.json").unlink()
    assert sql(lake, "select count(*) from neutron.runs where finished") == [(1,)]
