"""The tasks of the compaction and mapping flows."""

from buslake.can.vendor import adoption
from buslake.can.vendor import dashboard_tables as listings
from buslake.jobs.summary import counted
from buslake.lake.upkeep import compaction
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import step_task

refresh_dashboard_tables = step_task(
    "refresh-listings", listings.refresh_dashboard_tables, lambda _: "devices and messages are listed"
)

MAP_TASKS = (
    step_task("adopt-files", adoption.adopt, lambda found: f"took over {counted(found.files, 'file')}"),
    refresh_dashboard_tables,
    refresh_mapping,
)

COMPACT_TASKS = (
    step_task(
        "plan-compaction",
        compaction.plan_compaction,
        lambda units: f"{counted(len(units), 'merge')} to commit",
    ),
    step_task(
        "merge-tables",
        compaction.merge_tables,
        lambda merged: f"{merged.before:,} files became {merged.after:,}",
    ),
    step_task("tidy", compaction.tidy, lambda number: f"deleted {counted(number, 'leftover')}"),
    refresh_mapping,
)
