"""The step that ends every job which writes the lake."""

from buslake import catalog
from buslake.can.vendor.time_types import unify_time_types
from buslake.jobs.runner import Runner
from buslake.lake.lake import Lake
from buslake.lake.sql import mapping


def end_with_mapping(lake: Lake, runner: Runner, failures: list[str], rebuild: bool = False) -> None:
    """Refresh the mapping. If that fails the job has failed, but it still reports what it committed."""
    with runner.reporting(mapping.MAPPING, failures):
        runner.call(refresh_mapping, lake, rebuild)


def refresh_mapping(lake: Lake, rebuild: bool = False) -> int:
    """Bring `buslake.duckdb` up to date, and return how many tables it holds."""
    if not lake.snapshot().number:  # a job that found nothing still leaves a lake that answers SQL
        with lake.transaction("map") as transaction:
            transaction.commit()
    try:
        unify_time_types(lake)  # any job may have put the first file of ours into a table of the vendor's
    finally:
        lake.log.note_progress()
        count = mapping.refresh(lake, catalog.describe, rebuild)
    return count
