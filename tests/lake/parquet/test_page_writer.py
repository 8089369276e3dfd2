"""Files around pages that a source has encoded itself."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from buslake.lake.parquet.page_writer import ColumnChunk, FileSchema, PageWriter

ROWS, GROUPS = 100_000, 40


def values(seed):
    return np.random.default_rng(seed).integers(0, 4, ROWS)


def write_on_other_threads(paths):
    layout = FileSchema(pa.schema([pa.field("n", pa.int64(), nullable=False)]), "n")
    files = [PageWriter(path, layout) for path in paths]

    def fill(index):
        page = values(index).tobytes()
        for _ in range(GROUPS):
            files[index].write([ColumnChunk(b"", page, bounds=(0, 3))], [("owner", ROWS)])
        files[index].close()

    with ThreadPoolExecutor(len(files)) as pool:
        list(pool.map(fill, range(len(files))))


def test_files_that_one_thread_opened_can_be_written_by_others_at_once(tmp_path):
    """It runs in a process of its own, since a compressor that two threads share crashes the interpreter."""
    paths = [tmp_path / f"{index}.parquet" for index in range(4)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(write_on_other_threads, paths).result()
    for index, path in enumerate(paths):
        assert np.array_equal(pq.read_table(path)["n"], np.tile(values(index), GROUPS))
