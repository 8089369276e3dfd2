"""Events, against a plain loop over the rows that were sent."""

from datetime import timedelta

from tests.can.builders import DEVICE, at, decode, log, put
from tests.can.derived.journeys import EVENTS, edges, resampled
from tests.can.rules import DBC, custom, event, heats
from tests.support import sql


def test_events_match_a_row_by_row_state_machine(decoded):
    lake, said, *_ = decoded
    for rule in EVENTS:
        samples = resampled(said["Oil"], int(rule["raster"][:-1])) if rule["raster"] else said["Oil"]
        expected = []
        for time, kind, value in edges(samples, rule):
            fixes = [place for when, place in said["Pos"] if time - timedelta(seconds=10) <= when <= time]
            name = rule["event_name"]
            identity = (name, DEVICE, f"{name}_{DEVICE}_{time:%Y%m%dT%H%M%S}", "CAN1_Oil", "Heat")
            expected.append(
                (
                    time,
                    *identity,
                    kind,
                    int(kind == "Start"),
                    value,
                    *(fixes[-1] if fixes else (None, None)),
                    f"{time:%Y/%m/%d}",
                )
            )
        assert (
            sql(lake, f"from tbl_aggregations_events where EventName = '{rule['event_name']}' order by t")
            == expected
            != []
        )


def test_the_vendors_worked_examples_hold(folder, lake):
    frames = [(seconds, 1, [n]) for n, seconds in enumerate([0.3, 0.7, 1.2, 5.0, 8.5], 1)]
    files = {
        "a.dbc": DBC,
        "a.MF4": log(frames),
        "b.MF4": heats([12, 7, 3, 7, 11, 7, 12, 4], device="11111111"),
    }
    files |= {
        "events.json": {"events": [event()]},
        "custom-messages.json": [custom("Even", "resample", ["CAN1_Oil"], "1S")],
    }
    decode(put(folder, files), lake)
    assert sql(lake, f"select t, Heat from tbl_{DEVICE}_even") == [
        (at(1), 2),
        (at(2), 3),
        (at(5), 4),
        (at(6), 4),
    ]
    assert sql(lake, "select EventType, SignalValue from tbl_aggregations_events") == [
        ("Stop", 3),
        ("Start", 11),
        ("Stop", 4),
    ]
    for t, event_id in sql(lake, "select t, EventId from tbl_aggregations_events"):
        assert event_id == f"Hot_11111111_{t:%Y%m%dT%H%M%S}"


def test_another_input_folders_rules_leave_a_devices_events_alone(folder, lake, tmp_path):
    decode(put(folder, {"a.dbc": DBC, "a.MF4": heats([0, 12]), "events.json": {"events": [event()]}}), lake)
    files = {
        "a.dbc": DBC,
        "a.MF4": heats([0, 12], device="11111111"),
        "events.json": {"events": [event("Other")]},
    }
    decode(put(tmp_path / "elsewhere", files), lake)
    found = sql(lake, "select DeviceID, EventName from tbl_aggregations_events order by 1")
    assert found == [("11111111", "Other"), (DEVICE, "Hot")]
