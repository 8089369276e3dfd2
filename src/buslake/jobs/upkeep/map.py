"""The map job: take over the files of CSS Electronics' tool, and rebuild `buslake.duckdb`."""

from dataclasses import dataclass

from buslake.can.vendor.adoption import adopt_files
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.errors import SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.base import counted
from buslake.jobs.summaries.upkeep import MapSummary
from buslake.lake.lake import Lake
from buslake.settings import LakeSettings


@dataclass
class TakeoverSummary(MapSummary):
    vendor_rows_replaced: int = 0

    def lines(self) -> list[str]:
        replaced = (
            f"Replaced {counted(self.vendor_rows_replaced, 'row')} of the vendor's by those of decoded logs."
        )
        return super().lines() + [replaced] * bool(self.vendor_rows_replaced)


def run(settings: LakeSettings, runner: Runner) -> MapSummary:
    lake = Lake.shared(settings.lake)
    adoption = runner.call(adopt_files, lake)
    if not lake.log.head().number:
        raise SettingsError(
            f"{settings.lake} is not a lake, and holds no Parquet files in the vendor's layout"
        )
    runner.call(refresh_dashboard_tables, lake)
    return TakeoverSummary(runner.call(refresh_mapping, lake, rebuild=True), *adoption)
