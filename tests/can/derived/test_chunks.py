"""A day is read in chunks, and where they end changes nothing."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from buslake.can.derived import aggregates, chunks, events
from buslake.lake.log.records import DataFile
from buslake.storage import open_store
from tests.can.builders import decode, put, tables_by_sql
from tests.can.derived.journeys import RULES


@pytest.mark.parametrize("decoded", [0], indirect=True)
def test_events_custom_messages_and_trips_are_the_same_in_small_chunks(decoded, tmp_path, monkeypatch):
    lake, _, logs, _ = decoded
    for name, value in (("BATCH_ROWS", 23), ("CHUNK_ROWS", 40), ("WRITTEN_BYTES", 4000)):
        monkeypatch.setattr(chunks, name, value)
    monkeypatch.setattr(events, "_HELD_BYTES", 1)
    decode(put(tmp_path / "logs", RULES | logs), tmp_path / "lake")
    assert tables_by_sql(tmp_path / "lake") == tables_by_sql(lake)


@pytest.mark.parametrize("disorder", [0, 30])
def test_overlapping_files_merge_into_one_order_while_few_rows_are_held(tmp_path, monkeypatch, disorder):
    monkeypatch.setattr(chunks, "BATCH_ROWS", 50)
    rng, files, expected = np.random.default_rng(disorder), {}, []
    # The first file ends with a log that came late, and the last has another column and whole numbers.
    for name, parts in {"a": [(0, 3000), (100, 200)], "b": [(90, 40)], "c": [(2000, 400)]}.items():
        tables = []
        for start, count in parts:
            stamps = start + np.arange(count) // 2 * 2 + rng.integers(0, disorder + 1, count)
            values = len(expected) + np.arange(count)
            columns = {"t": pa.array(stamps, chunks.TIME), "v": values if name == "c" else values * 1.0}
            tables.append(pa.table(columns | ({"w": values} if name == "c" else {})))
            expected += [(t, stamps[0], v) for t, v in zip(stamps, values, strict=True)]
        pq.write_table(pa.concat_tables(tables), tmp_path / name, row_group_size=300)
        stamps = chunks.times(pa.concat_tables(tables))
        owners = tuple((str(start), count) for start, count in parts)
        files[name] = DataFile(0, str(name == "c"), owners, span=(stamps.min(), stamps.max()))
    store = open_store(str(tmp_path))
    found = list(chunks.MergedFiles(store, files, None, lambda key, _: store.open(key), str).stream(50))
    assert pa.concat_tables(found)["v"].to_pylist() == [value for *_, value in sorted(expected)]
    assert found[0].schema.types == [chunks.TIME, pa.float64(), pa.int64()]
    assert max(map(len, found)) <= 500


@pytest.mark.parametrize("count", [1, 300, 2001, 2002])
def test_a_trip_too_long_to_hold_is_aggregated_to_the_last_bit_as_numpy_does(monkeypatch, count):
    monkeypatch.setattr(aggregates, "HELD_VALUES", 256)
    values = np.random.default_rng(count).normal(size=count) * 1e3
    values[5::7] = np.nan
    present, steps = values[~np.isnan(values)], np.diff(values)
    expected = {"first": values[0], "last": values[-1], "min": present.min(), "max": present.max()}
    expected |= {"avg": present.mean(), "median": np.median(present), "sum": present.sum()}
    expected |= {"delta_sum": steps[~np.isnan(steps)].sum()}
    expected |= {"delta_sum_pos": steps[steps > 0].sum(), "delta_sum_neg": steps[steps < 0].sum()}
    with closing(aggregates.Spool(np.array_split(values, 5))) as spool:
        found = {name: aggregates.aggregate(name, spool, len(present)) for name in expected}
    np.testing.assert_equal(found, expected)
