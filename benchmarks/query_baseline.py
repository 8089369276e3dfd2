"""The alternative: DuckDB over one pyarrow file per log and message, in the vendor's folders.

DuckDB's wheel has no httpfs. On S3 it reads an Arrow dataset, which is several times quicker than a
registered file system. Usage: ROOT QUERY. It prints the seconds from connecting to the result, and the result.
"""

import os
import sys
import time

import duckdb

DEVICES = [f"BE4C{number:04X}" for number in range(4)]
MESSAGE = "CAN1_EEC1_S00"
ONE, FLEET = f"tbl_{DEVICES[1]}_{MESSAGE}".lower(), f"can.{MESSAGE}".lower()


def on_disk(connection: duckdb.DuckDBPyConnection, root: str, device: str) -> str:
    return f"read_parquet('{root}/{device}/{MESSAGE}/**/*.parquet')"


def on_s3(connection: duckdb.DuckDBPyConnection, root: str, device: str) -> str:
    store = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"])
    folder = f"{root.removeprefix('s3://')}/{device}/{MESSAGE}"
    connection.register(device, pyarrow.dataset.dataset(folder, filesystem=store))
    return device


if __name__ == "__main__":
    root, query = sys.argv[1:]
    if root.startswith("s3://"):
        import pyarrow.dataset
        import pyarrow.fs
    started = time.perf_counter()
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    source = on_s3 if root.startswith("s3://") else on_disk
    name, devices = (FLEET, DEVICES) if FLEET in query else (ONE, DEVICES[1:2])
    view = " UNION ALL ".join(
        f"SELECT *, '{d}' AS device FROM {source(connection, root, d)}" for d in devices
    )
    connection.execute(f"CREATE TEMP VIEW signals WITH (DEFER_BINDING) AS {view}")
    rows = connection.execute(query.replace(name, "signals")).fetchall()
    print(time.perf_counter() - started, rows)
