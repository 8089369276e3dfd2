"""The upkeep jobs, called in this process."""

import pyarrow as pa
import pyarrow.parquet as pq

from buslake.jobs.runner import Runner
from buslake.jobs.upkeep import compact as compact_job
from buslake.jobs.upkeep import forget as forget_job
from buslake.jobs.upkeep import repair as repair_job
from buslake.jobs.upkeep.settings import CompactSettings, ForgetSettings, RepairSettings
from buslake.storage import open_store


def compact(lake, **settings):
    return compact_job.run(CompactSettings(lake=lake, **settings), Runner())


def repair(lake, **settings):
    return repair_job.run(RepairSettings(lake=lake, **settings), Runner())


def forget(lake, **selectors):
    """Forget something, and check that the preview changed nothing and told the truth."""
    before = sorted(entry.key for entry in open_store(str(lake)).walk())
    preview = forget_job.run(ForgetSettings(lake=lake, **selectors), Runner())
    assert sorted(entry.key for entry in open_store(str(lake)).walk()) == before
    summary = forget_job.run(ForgetSettings(lake=lake, yes=True, **selectors), Runner())
    assert (summary.rows, summary.inputs, summary.failed) == (preview.rows, preview.inputs, False)
    return summary


def copy(source, target):
    source, target = open_store(str(source)), open_store(str(target))
    source.each(lambda entry: target.write(entry.key, source.read(entry.key)), list(source.walk()))


def all_values(lake):
    """The text of every row in every Parquet file below a lake, whatever its folder or suffix."""
    store = open_store(str(lake))
    files = [data for entry in store.walk() if (data := store.read(entry.key)).startswith(b"PAR1")]
    return repr([rows_of(data) for data in files])


def rows_of(data):
    rows = pq.ParquetFile(pa.BufferReader(data)).read()
    plain = pa.schema(f.with_type(pa.int64()) if f.type == pa.timestamp("ns") else f for f in rows.schema)
    return rows.cast(plain).to_pylist()
