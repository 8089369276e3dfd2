"""The tasks of the backlog and trips flows."""

from buslake.can.backlog import derive, planning
from buslake.can.backlog import notifications as announce
from buslake.jobs import backlog, trips
from buslake.jobs.summary import counted
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import step_task
from buslake.tasks.upkeep import refresh_dashboard_tables

BACKLOG_TASKS = (
    step_task(
        "plan-backlog",
        planning.plan_backlog,
        lambda plan: (
            f"{counted(plan.selected, 'log')} selected; {counted(len(plan.batches), 'batch', 'batches')} to decode"
        ),
    ),
    step_task("decode-batch", backlog.decode_batch, lambda findings: f"committed {findings.batch}"),
    step_task(
        "find-unsettled-devices",
        derive.find_changed_devices,
        lambda found: f"{counted(len(found), 'device')} changed",
    ),
    step_task(
        "derive-device",
        derive.derive_device,
        lambda written: "computed " + ", ".join(counted(number, what) for what, number in written.items()),
    ),
    step_task(
        "find-new-events",
        announce.find_new_events,
        lambda news: f"{counted(len(news.events), 'event')} to emit",
    ),
    step_task("mark-announced", announce.mark_events_sent, lambda _: "events are marked as sent"),
    refresh_dashboard_tables,
    refresh_mapping,
)

TRIP_TASKS = (
    step_task("plan-trips", trips.plan_trips, lambda _: "aggregations.json is valid"),
    step_task("summarise-trips", trips.summarise_trips, lambda number: f"wrote {counted(number, 'trip')}"),
    refresh_mapping,
)
