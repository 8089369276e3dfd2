"""Typed tables hold every value, whatever the types and keys do."""

import json
import math

import pytest

from buslake.mqtt.columns import MAX_KEY_COLUMNS, SHARED_COLUMNS
from buslake.mqtt.ingest import writer
from tests.mqtt.samples import ingest, message, write
from tests.support import sql

DRIFTS = {
    "float": (52, 52.5, "DOUBLE", [52.0, 52.5]),
    "long": (1, 2**64 + 1, "DECIMAL(38,0)", [1, 2**64 + 1]),
    "long_float": (2**53 + 1, 0.1, "VARCHAR", [str(2**53 + 1), "0.1"]),
    "huge": (1, 10**40, "VARCHAR", ["1", str(10**40)]),
    "text": (7, "7 : 3", "VARCHAR", ["7", "7 : 3"]),
    "flag": (True, 2, "VARCHAR", ["true", "2"]),
    "nested": ('a "b"', [1], "JSON", ['"a \\"b\\""', "[1]"]),
    "late": (None, False, "BOOLEAN", [None, False]),
    "never": (None, None, "VARCHAR", [None, None]),
}


def load(tmp_path, lake, *files):
    """Each list of `data` values is a file of its own, loaded by a run of its own."""
    for number, values in enumerate(files):
        ingest(lake, write(tmp_path / f"{number}.metadata", *map(message, values)))


def types(lake):
    return {name: kind for name, kind, *_ in sql(lake, "describe mqtt.a_b")[len(SHARED_COLUMNS) :]}


@pytest.mark.parametrize("apart", [False, True], ids=["within a file", "between files"])
def test_types_that_drift_widen_without_losing_a_value(tmp_path, lake, apart):
    early, late = ({key: drift[side] for key, drift in DRIFTS.items()} for side in (0, 1))
    load(tmp_path, lake, *([[early], [late]] if apart else [[early, late]]))
    assert types(lake) == {key: drift[2] for key, drift in DRIFTS.items()} | {"extra": "JSON"}
    columns = ", ".join(f'list("{key}" order by file, line)' for key in DRIFTS)
    assert sql(lake, f"select {columns} from mqtt.a_b") == [tuple(drift[3] for drift in DRIFTS.values())]


def test_numbers_and_text_that_strict_parsers_refuse_are_kept(tmp_path, lake):
    line = rb'{"topic":"a/b","data":{"x":NaN,"y":-Infinity,"z":1e999,"s":"\u00e9\u20ac\n\/","t":1.0E-5}}'
    ingest(lake, write(tmp_path / "a", line, message({"s": "\U0001f600 \ud83d"})))
    (x, *first), second = sql(lake, "select x, y, z, t, s from mqtt.a_b order by line")
    assert math.isnan(x)
    assert (first, second[-1]) == ([-math.inf, "1e999", 1e-5, "é€\n/"], "\U0001f600 \ufffd")
    assert sql(lake, "select count(data.s) from mqtt.messages") == [(2,)]


def test_a_key_seen_once_among_thousands_of_rows_gets_its_column(tmp_path, lake):
    load(tmp_path, lake, [{"n": n} | ({"rare": "yes"} if n == 1777 else {}) for n in range(3000)])
    assert sql(lake, "select n, rare, extra from mqtt.a_b where rare is not null") == [(1777, "yes", None)]


def test_dynamic_keys_go_to_one_column(tmp_path, lake):
    rows = [{"round": n, f"player_{n}": n, "scores": {f"P{n}": n}} for n in range(1000)]
    load(tmp_path, lake, rows, [{"player_7": 0}])
    assert types(lake) == {"player_7": "BIGINT", "round": "BIGINT", "scores": "JSON", "extra": "JSON"}
    assert sql(lake, "select player_7, scores.P7, extra from mqtt.a_b where round = 7") == [
        (7, "7", '{"player_7":7}')
    ]


def test_keys_that_differ_from_file_to_file_stop_at_the_limit_and_stay_readable(tmp_path, lake):
    rows = [
        {f"q{file}_{n}": {"a": None} if n % 2 else n for n in range(70)} | {"a/b": 1} for file in range(3)
    ]
    load(tmp_path, lake, *([row] for row in rows))
    names = list(types(lake))
    assert len(names) == MAX_KEY_COLUMNS + 1
    found = sql(lake, f"select to_json(t) from (select {', '.join(names)} from mqtt.a_b order by file) t")
    for row, (text,) in zip(rows, found, strict=True):
        values = {key: value for key, value in json.loads(text).items() if value is not None}
        assert values.pop("extra") | values == row


def test_keys_that_collide_or_look_like_sql_keep_their_own_values(tmp_path, lake):
    first = {"Speed": 1, "source": 2, "data_source": 3, "extra": 4, "a'); --\"": 5, "": 6, "two w.rds": 7}
    load(tmp_path, lake, [first], [{"speed": 8, "SPEED": 9}, [1, 2], "text"])
    query = (
        'select speed, "Speed~2", "SPEED~3", data_source, data_data_source, data_extra, "two w.rds", extra'
    )
    assert sql(lake, f"{query} from mqtt.a_b order by file, line") == [
        (None, 1, None, 2, 3, 4, 7, json.dumps({"a'); --\"": 5, "": 6}, separators=(",", ":"))),
        (8, None, 9, *[None] * 5),
        (*[None] * 7, '{"data":[1,2]}'),
        (*[None] * 7, '{"data":"text"}'),
    ]


def test_a_key_spelt_with_escapes_is_not_lost(tmp_path, lake):
    ingest(
        lake,
        write(
            tmp_path / "a", rb'{"\u0074opic":"a/b","data":{}}', rb'{"topic":"a/b","data":{"x":1,"\u0078":2}}'
        ),
    )
    assert sql(lake, "select x, extra from mqtt.a_b order by line") == [(None, None), (1, '{"x":2}')]


def test_topics_that_come_to_one_name_keep_apart_and_keep_their_names(tmp_path, lake):
    topics = ["a_b", "A/b", "messages", "../../up"]
    for number, topic in enumerate(topics):
        ingest(lake, write(tmp_path / str(number), message({"n": number}, topic)))
    names = ["a_b", "a_b_2", "messages_2", "______up"]
    assert dict(sql(lake, "select topic, table_name from mqtt.topics")) == dict(
        zip(topics, names, strict=True)
    )
    assert sql(lake, " union all ".join(f"select n from mqtt.{name}" for name in names)) == [
        (0,),
        (1,),
        (2,),
        (3,),
    ]


def test_topics_past_the_limit_stay_in_messages_with_a_notice(tmp_path, lake, monkeypatch):
    monkeypatch.setattr(writer, "MAX_TYPED_TOPICS", 2)
    summary = ingest(lake, write(tmp_path / "a", *(message(topic=topic) for topic in "abbccd")))
    assert "2 messages on the quietest" in summary.notices[0]
    assert sql(lake, "select topic from mqtt.topics order by 1") == [("b",), ("c",)]
    assert sql(lake, "select count(*) from mqtt.messages") == [(6,)]
