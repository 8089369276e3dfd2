"""What makes an ingest quick changes none of its results."""

import json
import random

import pyarrow.parquet as pq
import pytest

from buslake.lake.parquet.arrow_writer import ArrowWriter
from buslake.mqtt.ingest import helpers, message_rows, writer
from tests.mqtt.samples import ingest, message, numbered, write
from tests.support import sql


def test_a_payload_held_in_a_string_is_spelt_as_python_spells_it(tmp_path, lake):
    chance = random.Random(1)
    numbers = [chance.uniform(-1, 1) * 10 ** chance.randint(-7, 18) for _ in range(500)]
    values = [
        *map(repr, numbers),
        *(f"{number:.{chance.randint(1, 20)}f}" for number in numbers),
        *("-0", "-0.0", "0.00", "1E5", "NaN", "9" * 30, r'"\u00e9\/\u0022\u000a\\"'),
        *('{"a": 1, "b": {"a": 2}, "a": 3}', r'{"a": 1, "\u0061": 2}', "[" * 170 + "]" * 170),
    ]
    payloads = [f'{{"v" : {value} }}' for value in values]
    wrapped = [{"message": f'{{"data":{payload}}}'} for payload in payloads]
    ingest(lake, write(tmp_path / "a", *wrapped, *({"error": {"data": payload}} for payload in payloads)))
    spelt = [json.dumps(json.loads(x), ensure_ascii=False, separators=(",", ":")) for x in payloads]
    assert sql(lake, "select data::varchar, recovered from mqtt.messages order by line") == [
        (text, recovered) for recovered in (False, True) for text in spelt
    ]


def test_an_envelope_may_have_many_values_and_several_spellings_of_one(tmp_path, lake):
    hosts = [f"h{n % 1500}" for n in range(3000)]
    lines = [message(topic="é", host=host) for host in hosts]
    ingest(lake, write(tmp_path / "a", *lines, json.dumps(lines[0], ensure_ascii=False).encode()))
    assert sql(lake, "select list(host order by line) from mqtt.messages") == [([*hosts, "h0"],)]
    assert sql(lake, "select messages, topics from mqtt.trials") == [(3001, 1)]


def test_a_typed_table_holds_no_trace_of_the_rows_of_other_topics(tmp_path, lake):
    """Forgetting rewrites only the files that have rows to forget."""
    ingest(lake, write(tmp_path / "a", message(topic="a", source="kept"), message(topic="b", source="other")))
    (file,) = lake.glob("mqtt/topics/a-*/*.parquet")
    stored = pq.ParquetFile(file, read_dictionary=["source"]).read()["source"]
    assert stored.chunk(0).dictionary.to_pylist() == ["kept"]


@pytest.mark.parametrize("cores", [1, 4])
def test_a_row_group_that_cannot_be_written_fails_its_file_on_any_thread(tmp_path, lake, monkeypatch, cores):
    monkeypatch.setattr(helpers, "_CORES", cores)
    monkeypatch.setattr(message_rows, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(writer, "_GROUP_BYTES", 20_000)
    file = numbered(tmp_path / "a", 300)
    real_write = ArrowWriter.write

    def fail_at_the_last(self, rows, owners):
        if "raw" in rows.column_names and rows["line"][-1].as_py() == 300:
            raise MemoryError
        real_write(self, rows, owners)

    with monkeypatch.context() as patch:
        patch.setattr(ArrowWriter, "write", fail_at_the_last)
        assert ingest(lake, file).unfinished == 1
    assert ingest(lake, file).loaded == 1
    (stored,) = lake.glob("mqtt/messages/*.parquet")
    assert pq.ParquetFile(stored).read()["line"].to_pylist() == list(range(1, 301))
