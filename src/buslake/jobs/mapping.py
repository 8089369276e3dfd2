"""The step that ends every job which writes the lake."""

from buslake import catalog
from buslake.lake.lake import Lake
from buslake.lake.sql import mapping


def refresh_mapping(lake: Lake, rebuild: bool = False) -> int:
    """Bring `buslake.duckdb` up to date, and return how many tables it holds."""
    if not lake.log.head().number:  # a job that found nothing still leaves a lake that answers SQL
        with lake.transaction("map") as transaction:
            transaction.commit()
    return mapping.refresh(lake, catalog.describe, rebuild)
