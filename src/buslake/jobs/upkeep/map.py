"""The map job: take over the files of CSS Electronics' tool, and rebuild `buslake.duckdb`."""

from buslake import catalog
from buslake.can.vendor.adoption import adopt_files
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.errors import SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.upkeep import MapSummary
from buslake.lake.lake import Lake
from buslake.settings import LakeSettings


def run(settings: LakeSettings, runner: Runner) -> MapSummary:
    lake = Lake.shared(settings.lake)
    adoption = runner.call(adopt_files, lake)
    if not lake.log.head().number:
        raise SettingsError(
            f"lake: {settings.lake!r} is not a lake, and holds no Parquet files in the vendor's layout; "
            "check the path"
        )
    runner.call(refresh_dashboard_tables, lake)
    summary = MapSummary(runner.call(refresh_mapping, lake, rebuild=True), *adoption, lake=lake.store.root)
    # The tables of one device each are many, and stand behind those that join the devices.
    relations = sorted(
        catalog.describe(lake.log.head()),
        key=lambda r: (r.schema == "main", r.schema == "meta", r.name != "events"),
    )
    summary.names = [relation.full_name.removeprefix("main.") for relation in relations]
    return summary
