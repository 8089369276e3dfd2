"""A database format is one reader and one line of the registry."""

import json

import pytest

from buslake.can.databases.formats import DATABASE_FORMATS
from buslake.can.databases.model import Database, Message, Signal
from buslake.errors import SettingsError
from tests.can.builders import DEVICE, decode, log, put
from tests.support import sql

LOG = log([(1, 256, [1, 2, 3], 1), (2, 256, [4, 5, 6], 2)])


def read_toy(file, data):
    """JSON that names, for each bus, the bytes of message 256. A name with `?` lacks its multiplexor."""
    databases = []
    for bus, names in json.loads(data).items():
        signals = [
            Signal(name, 8 * byte, 8, False, False, 1, 0, 0, 0, ranges=((1, 1),) if "?" in name else ())
            for byte, name in enumerate(names)
        ]
        databases.append(Database(file, [Message(256, "Toy", 8, signals)], part=bus, bus=bus))
    return databases


@pytest.fixture(autouse=True)
def toy_format(monkeypatch):
    monkeypatch.setitem(DATABASE_FORMATS, ".toy", read_toy)


def test_the_model_names_columns_and_checks_multiplexors_for_any_format(folder, lake):
    summary = decode(put(folder, {"car.TOY": {"CAN1": ["t", "A b", "Lost?"]}, "a.MF4": LOG}), lake)
    assert sql(lake, "select t_2, A_b from can.can1_toy") == [(1, 2)]
    assert summary.notices == [
        "car.TOY#CAN1: Lost? is left out: no single multiplexor leads to it",
        "car.TOY#CAN1: the column of t in Toy is t_2",
        "car.TOY#CAN1: the column of A b in Toy is A_b",
    ]


def test_one_file_can_define_several_buses(folder, lake):
    groups = {"dbc_groups": [{"devices": [DEVICE], "dbc_files": ["cars/a.toy"]}]}
    put(folder, {"cars/a.toy": {"CAN1": ["A"], "CAN2": ["B"]}, "dbc-groups.json": groups, "a.MF4": LOG})
    decode(folder, lake)
    assert sql(lake, "select A, B from can.can1_toy, can.can2_toy") == [(1, 4)]
    assert sql(lake, "select bus, signal from meta.signals order by bus") == [("CAN1", "A"), ("CAN2", "B")]
    assert decode(folder, lake).logs_decoded == 0
    decode(put(folder, {"cars/a.toy": {"CAN1": ["A"], "CAN2": ["C", "B"]}}), lake)
    assert sql(lake, "select A, B from can.can1_toy, can.can2_toy") == [(1, 5)]


def test_a_file_that_its_reader_cannot_parse_is_a_settings_error(folder, lake):
    with pytest.raises(SettingsError, match=r"car\.toy: Expecting"):
        decode(put(folder, {"car.toy": "{", "a.MF4": LOG}), lake)


def test_two_buses_under_one_name_are_refused(folder, lake, monkeypatch):
    monkeypatch.setitem(
        DATABASE_FORMATS, ".toy", lambda file, _: [Database(file, [], bus=bus) for bus in ("CAN1", "CAN2")]
    )
    with pytest.raises(SettingsError, match="two of its buses have the same name"):
        decode(put(folder, {"car.toy": "", "a.MF4": LOG}), lake)
