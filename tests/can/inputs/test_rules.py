"""Mistakes in the control files for events, custom messages and trips."""

import pytest

from buslake.errors import SettingsError
from tests.can.builders import EXTENDED, J1939, decode, log, put
from tests.can.rules import DBC, FENCES, custom, event, heats, trip_rules


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "events.json",
            {"events": [event(trigger_signals=["heet"])]},
            "events[0]: CAN1_Oil has no signal heet; the nearest is Heat",
        ),
        ("events.json", {"events": [event(raster="soon")]}, "events[0].raster: expected"),
        (
            "events.json",
            {"events": [event(exact_match="false")]},
            "events[0].exact_match: Input should be a valid boolean",
        ),
        ("events.json", {"events": [event(messages_filtered_list=["CAN1_Oil"])]}, "events[0]: with equals"),
        (
            "custom-messages.json",
            [custom("Z", "custom_geofences", ["CAN1_Pos"])],
            "[0].function: custom_geofences needs",
        ),
        (
            "custom-messages.json",
            [custom("Z", "delta_distance", ["CAN1_Pos"])],
            "[0]: CAN1_Pos has no signal DistanceTrip",
        ),
        (
            "custom-messages.json",
            [custom("CAN1_Oil", "resample", ["CAN1_Pos"])],
            "[0].custom_message_name: a DBC writes",
        ),
        ("geofences.json", [FENCES[0] | {"latitude": 91}], "[0].latitude: Input should be less"),
        (
            "aggregations.json",
            trip_rules(first="01/05/2024"),
            "config.date.start_date: expected a date as YYYY-MM-DD",
        ),
        (
            "aggregations.json",
            trip_rules(signal="Hear"),
            "cluster_details[0].details.aggregations[0]: CAN1_Oil has no signal Hear",
        ),
    ],
)
def test_a_bad_rule_is_named_before_any_work(folder, lake, name, content, message):
    with pytest.raises(SettingsError) as caught:
        decode(put(folder, {"a.dbc": DBC, "a.MF4": heats([1]), name: content}), lake)
    assert f"{name}: {message}" in str(caught.value)
    assert not lake.exists()


def test_an_unknown_message_or_key_is_a_notice(folder, lake):
    rules = {"events": [event(messages_filtered_list=[["CAN1_Oyl"]], colour="red")]}
    assert decode(put(folder, {"a.dbc": DBC, "events.json": rules}), lake).notices == [
        "events.json: unknown key events[0].colour is ignored",
        "events.json: events[0]: there is no message CAN1_Oyl; the nearest is CAN1_Oil",
    ]


def test_a_name_without_its_senders_suffix_is_pointed_out(folder, lake):
    dbc = DBC.replace("BO_ 1 ", f"BO_ {EXTENDED | 0x18FEEEFE} ") + J1939
    files = {
        "a.dbc": dbc,
        "a.MF4": log([(0, EXTENDED | 0x18FEEE00, [1])]),
        "events.json": {"events": [event()]},
    }
    assert decode(put(folder, files), lake).notices == [
        "events.json: no device has rows of CAN1_Oil; the nearest is CAN1_Oil_S00"
    ]
