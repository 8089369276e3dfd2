"""The alternative: asammdf's `extract_bus_logging`, then pyarrow, in a process per core.

It is given every advantage that its API allows: the DBCs are parsed once per process, labels are not
looked up, and nothing is deduplicated, synced or catalogued. On S3 it has two processes per core, so that one
waits while the other works. Usage: INPUT OUTPUT [BUCKET], where BUCKET holds the logs of INPUT and gets the output.
"""

import io
import os
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import heatshrink2
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
from asammdf import MDF
from asammdf.blocks.utils import load_can_database


@cache
def databases(folder: Path) -> list[tuple[object, int]]:
    """Each DBC with the channel that its name begins with, as in can1-engine.dbc."""
    return [(load_can_database(path), int(path.name[3])) for path in sorted(folder.glob("*.dbc"))]


@cache
def s3() -> pyarrow.fs.S3FileSystem:
    return pyarrow.fs.S3FileSystem(
        endpoint_override=os.environ["AWS_ENDPOINT_URL"], region=os.environ["AWS_REGION"]
    )


def convert(log: Path, folder: Path, output: Path, bucket: str = "") -> int:
    source: Path | io.BytesIO = log
    if bucket:
        source = io.BytesIO(s3().open_input_stream(f"{bucket}/{log.relative_to(folder)}").readall())
    elif log.suffix == ".MFC":
        data = log.read_bytes()
        lookahead, window = struct.unpack_from(">II", data, 20)
        stream = data[28:-4] if data[13] else data[28:]  # version 1 ends in a checksum
        source = io.BytesIO(
            heatshrink2.decompress(stream, window_sz2=window.bit_length() - 1, lookahead_sz2=lookahead)
        )
    rows = 0
    with (
        MDF(source, process_bus_logging=False) as mdf,
        mdf.extract_bus_logging({"CAN": databases(folder)}) as decoded,
    ):
        start_us = int(mdf.header.start_time.timestamp() * 1e6)
        for index, group in enumerate(decoded.groups):
            channels = [(None, index, channel) for channel in range(1, len(group.channels))]
            if signals := decoded.select(channels, ignore_value2text_conversions=True, copy_master=False):
                columns = {
                    "t": ((signals[0].timestamps * 1e6).astype("int64") + start_us).view("datetime64[us]")
                }
                table = pa.table(columns | {signal.name: signal.samples for signal in signals})
                target = (
                    output
                    / log.parts[-3]
                    / f"{signals[-1].name}"
                    / f"{log.parts[-2]}_{log.stem}_{index}.parquet"
                )
                if bucket:
                    pq.write_table(table, f"{bucket}-{target}", filesystem=s3())
                else:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    pq.write_table(table, target)
                rows += table.num_rows
    return rows


if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:3])
    bucket = "".join(sys.argv[3:])
    logs = sorted(folder.rglob("*.MF[4C]"))
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)) * (2 if bucket else 1)) as pool:
        print(sum(pool.map(partial(convert, folder=folder, output=output, bucket=bucket), logs)))
