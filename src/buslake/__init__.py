"""CAN logs, MQTT trials and Kafka neutron streams in one Parquet lake."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Prefect reads these when it is imported, and reports usage unless they are set.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS", "false")
# With no API configured Prefect starts a temporary server, whose first start can outlast its own limit.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")


def connect(lake: str | os.PathLike[str]) -> DuckDBPyConnection:
    """Open a DuckDB connection that holds every table of the lake as of its latest commit.

    The connection is private: it blocks no writer, and what you create in it is not stored in the
    lake. Connect again to see later commits.
    """
    from buslake import query

    return query.connect(os.fspath(lake))
