"""The uploads job: decode every new CAN log, and emit its events."""

from buslake.can.backlog.notifications import find_new_events, mark_events_sent
from buslake.can.backlog.planning import DecodePlan, plan_uploads
from buslake.can.settings import DecodeSettings
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.jobs.can_steps import decode_batches, derive_devices
from buslake.jobs.mapping import end_with_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.backlog import BacklogSummary, summarise
from buslake.lake.lake import Lake


def run(settings: DecodeSettings, runner: Runner) -> BacklogSummary:
    lake = Lake.shared(settings.lake)
    plan = runner.call(plan_uploads, settings, lake)
    findings = decode_batches(plan, runner)
    derived = derive_devices(plan, runner, findings.failures)
    if emitted := _emit_events(plan, runner, derived.failed_devices):
        derived.written["emitted event"] = emitted
    runner.call(refresh_dashboard_tables, lake)
    end_with_mapping(lake, runner, findings.failures)
    return summarise(plan, findings, derived.written)


def _emit_events(plan: DecodePlan, runner: Runner, failed_devices: set[str]) -> int:
    news = runner.call(find_new_events, plan, failed_devices)
    for event in news.events:
        resource = {
            "prefect.resource.id": f"buslake.device.{event['DeviceID']}",
            "buslake.event": event["EventName"],
        }
        runner.emit(f"buslake.event.{event['EventType'].lower()}", resource, event)
    runner.call(mark_events_sent, plan, news)
    return len(news.events)
