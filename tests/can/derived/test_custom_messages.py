"""Custom messages, against plain loops over the rows that were sent."""

import itertools

import pyarrow.compute as pc
import pytest

from buslake.errors import SettingsError
from tests.can.builders import EXTENDED, J1939, at, decode, log, put
from tests.can.derived.journeys import edges, kilometres, resampled
from tests.can.rules import DBC, FENCES, custom, event, heats
from tests.support import sql


def test_custom_messages_match_row_by_row_functions(decoded):
    lake, said, *_ = decoded
    zones = [
        (
            time,
            next(
                (
                    f["id"]
                    for f in FENCES
                    if kilometres(place, (f["latitude"], f["longitude"])) <= f["radius"]
                ),
                0,
            ),
        )
        for time, place in resampled(said["Pos"], 2)
    ]
    assert sql(lake, "select t, GeofenceId from can.zone order by t") == zones
    inside = edges(zones, event(lower_threshold=0, upper_threshold=7))
    assert (
        sql(
            lake,
            "select t, EventType, SignalValue from tbl_aggregations_events where EventName = 'In' order by t",
        )
        == inside
    )
    odometer = dict(resampled(said["Odo"], 5))
    joined = [(time, heat, odometer[time][1]) for time, heat in resampled(said["Oil"], 5) if time in odometer]
    assert sql(lake, "select t, CAN1_Oil_Heat, CAN1_Odo_Speed from can.joined order by t") == joined
    moved = [
        (
            time,
            step := now[0] - before[0],
            step if now[2] and now[1] > 20 else None,
            step if now[2] and now[1] <= 20 else None,
        )
        for (_, before), (time, now) in itertools.pairwise(said["Odo"])
    ]
    assert sql(lake, "select * exclude (device, date_created) from can.moved order by t") == moved


def test_trouble_codes_of_all_senders_are_combined(folder, lake):
    dbc = f'BO_ {EXTENDED | 0x18FECAFE} DM01_DTC_1: 8 X\n SG_ DM01_SPN : 16|16@1+ (1,0) [0|0] "" X\n'
    dbc += f' SG_ DM01_SPN_High : 37|3@1+ (65536,0) [0|0] "" X\n{J1939}'
    frames = [(1, EXTENDED | 0x18FECA3D, [0, 0, 5, 0, 0x20]), (2, EXTENDED | 0x18FECA00, [0, 0, 9, 0, 0])]
    files = {
        "a.dbc": dbc,
        "a.MF4": log(frames),
        "custom-messages.json": [custom("Codes", "combine_dtcs", "CAN1_DM01_DTC_")],
    }
    decode(put(folder, files), lake)
    assert sql(lake, "select * exclude (device, date_created) from can.codes") == [
        (at(1), 5, 65536, 0x3D, 65541),
        (at(2), 9, 0, 0, 9),
    ]


def fahrenheit(rows, setting):
    return rows.append_column("Fahrenheit", pc.add(pc.multiply(rows["Heat"], 1.8), 32))


def test_a_users_function_comes_from_the_settings_alone(folder, lake):
    path = f"{__name__}:fahrenheit"
    put(
        folder,
        {"a.dbc": DBC, "a.MF4": heats([10]), "custom-messages.json": [custom("Warm", path, ["CAN1_Oil"])]},
    )
    with pytest.raises(SettingsError, match=r"\[0\].function: .* is not one of"):
        decode(folder, lake)
    decode(
        put(folder, {"custom-messages.json": [custom("Warm", "mine", ["CAN1_Oil"])]}),
        lake,
        functions={"mine": path},
    )
    assert sql(lake, "select Fahrenheit from can.warm") == [(50,)]
