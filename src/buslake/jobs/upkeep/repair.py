"""The repair job: make a damaged lake consistent, so that the next runs restore what it lost."""

from dataclasses import asdict

from buslake.can.vendor.adoption import adopt_files, is_adoptable
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.jobs.mapping import end_with_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.upkeep import RepairSummary
from buslake.jobs.upkeep.settings import RepairSettings
from buslake.jobs.upkeep.sources import LOSS_RECORDERS
from buslake.lake.lake import Lake
from buslake.lake.upkeep.erasure import scrub_records
from buslake.lake.upkeep.loss import RepairReport
from buslake.lake.upkeep.repair import Repair
from buslake.neutron.capture.run_store import place_released_runs


def run(settings: RepairSettings, runner: Runner) -> RepairSummary:
    lake = Lake(settings.lake)
    report = runner.call(mend_lake, lake, settings.dry_run)
    summary = RepairSummary(**asdict(report), dry_run=settings.dry_run)
    if not settings.dry_run:
        summary.notices += runner.call(adopt_files, lake, report.foreign).rejects
        runner.call(refresh_dashboard_tables, lake)
        runner.call(scrub_records, lake)
        end_with_mapping(lake, runner, summary.failures, rebuild=True)
    return summary


def mend_lake(lake: Lake, dry_run: bool) -> RepairReport:
    """Find missing, altered and stray files and records, and mend them in one commit."""
    report = Repair(lake.store.root, LOSS_RECORDERS, is_adoptable, dry_run).run()
    if not dry_run:
        place_released_runs(Lake(lake.store.root))
    return report
