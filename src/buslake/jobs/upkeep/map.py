"""The map job: take over the files of CSS Electronics' tool, and rebuild `buslake.duckdb`."""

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
            f"{settings.lake} is not a lake, and holds no Parquet files in the vendor's layout"
        )
    runner.call(refresh_dashboard_tables, lake)
    return MapSummary(runner.call(refresh_mapping, lake, rebuild=True), *adoption)
