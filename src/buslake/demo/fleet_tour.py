"""The demo's CAN part: a generated fleet is decoded and queried."""

from collections.abc import Callable
from pathlib import Path

from buslake.can.settings import BacklogSettings
from buslake.demo.fleet import write_fleet
from buslake.jobs.summaries.base import Summary
from buslake.settings import Settings

_QUERIES = [
    (
        "Engine speed across the fleet",
        "SELECT device, count(*) AS samples, round(avg(EngineSpeed)) AS mean_rpm, max(EngineSpeed) AS top_rpm "
        "FROM can.CAN1_EEC1_S00 GROUP BY device ORDER BY device",
    ),
    (
        "Where the coolant first ran hot",
        "SELECT MetaName AS truck, min(t) AS first, arg_min(round(Latitude, 3), t) AS latitude, count(*) AS times "
        "FROM tbl_aggregations_events JOIN tbl_aggregations_devicemeta USING (DeviceId) "
        "WHERE EventType = 'Start' GROUP BY truck ORDER BY truck",
    ),
]


def tour(folder: Path, lake: str, run: Callable[[str, Settings], Summary]) -> list[tuple[str, str]]:
    """Run the backlog flow through `run`, and return titled queries that show the result."""
    write_fleet(folder / "fleet")
    run("backlog_to_parquet", BacklogSettings(input=str(folder / "fleet"), lake=lake))
    return _QUERIES
