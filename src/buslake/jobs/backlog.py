"""The backlog job: plan, decode each batch, derive from each device's tables, refresh the mapping."""

from collections import Counter
from dataclasses import dataclass, field

from buslake.can.backlog.derive import derive_device, find_changed_devices
from buslake.can.backlog.diagnosis import Findings, commonest_unknown, likely_cause
from buslake.can.backlog.notifications import find_new_events, mark_events_sent
from buslake.can.backlog.planning import Batch, Plan, plan_backlog
from buslake.can.inputs.name_check import unused_names
from buslake.can.records import COUNTS, INPUTS
from buslake.can.settings import BacklogSettings, DecodeSettings
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner, explain
from buslake.jobs.summary import Summary, counted, first_few
from buslake.lake.lake import Lake


@dataclass
class BacklogSummary(Summary):
    """Counts of frames and rows cover the logs that this run decoded."""

    lake: str
    logs_selected: int
    batches: int
    earlier_rejects: int
    logs_decoded: int = 0
    logs_unchanged: int = 0
    duplicates: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    unknown_identifiers: dict[str, dict[str, int]] = field(default_factory=dict)
    no_match: str = ""
    """The likely cause, if there were frames and none of them matched a DBC."""
    derived: dict[str, int] = field(default_factory=dict)
    rejects: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.rejects or self.failures)

    def lines(self) -> list[str]:
        count = Counter(self.counts)
        others = {
            "unchanged": self.logs_unchanged,
            "duplicate": self.duplicates,
            "set aside": len(self.rejects),
            "failed": len(self.failures),
            "set aside earlier": self.earlier_rejects,
        }
        head = f"Decoded {self.logs_decoded:,} of {counted(self.logs_selected, 'log')}"
        head += f" into {counted(count['rows'], 'row')}"
        lines = [
            "; ".join([head, *(f"{number:,} {what}" for what, number in others.items() if number)]) + "."
        ]
        if not self.logs_selected:
            lines.append("The input holds no .MF4, .MFC, .MFE, .MFM or .MDF file.")
        if count["frames"]:
            lines.append(
                "Frames: {frames:,} read, {decoded:,} decoded, {unknown:,} of unknown identifier, "
                "{ignored:,} ignored, {too_short:,} too short. Values out of range: {out_of_range:,}.".format_map(
                    count
                )
            )
        if count["transfers"] or count["broken_transfers"] or count["joined_transfers"]:
            lines.append(
                "Transfers: {transfers:,} reassembled, {joined_transfers:,} joined across logs, "
                "{broken_transfers:,} broken.".format_map(count)
            )
        if self.no_match:
            lines.append(f"No frame matched any DBC. {self.no_match}")
        if self.derived:
            lines.append("Computed: " + ", ".join(counted(n, what) for what, n in self.derived.items()) + ".")
        unknown = [
            f"{bus}: " + ", ".join(f"{identifier} ({frames:,})" for identifier, frames in found.items())
            for bus, found in self.unknown_identifiers.items()
        ]
        for title, details in (
            ("Commonest unknown identifiers:", unknown),
            ("Set aside (see meta.rejects):", self.rejects),
            ("Failed, to be tried again by the next run:", self.failures),
            ("Notices (--json lists them all):" if len(self.notices) > 10 else "Notices:", self.notices),
        ):
            lines += [title, *first_few(details)] if details else []
        return lines


def decode_batch(batch: Batch) -> Findings:
    """Decode a batch of logs and commit it."""
    from buslake.can.backlog import (
        batch as decoding,  # loads the kernels, which a run with nothing new does not need
    )

    return decoding.decode_batch(batch)


def run(settings: DecodeSettings, runner: Runner) -> BacklogSummary:
    """With BacklogSettings, the selected logs. With plain DecodeSettings, all new uploads, announcing events."""
    lake = Lake.shared(settings.lake)
    plan = runner.call(plan_backlog, settings, lake)
    # While one batch is fetched or committed, another takes its core.
    under_way = 3 if "://" in settings.input + settings.lake else 2
    findings = _decode(plan, runner, settings.pool_size * under_way)
    derived: Counter[str] = Counter()
    unfinished = set()
    for work, outcome in runner.map(
        derive_device, runner.call(find_changed_devices, plan), settings.pool_size * (under_way - 1)
    ):
        if isinstance(outcome, Exception):
            findings.failures.append(f"device {work.device}: {explain(outcome)}")
            unfinished.add(work.device)
        else:
            derived += outcome
    if not isinstance(settings, BacklogSettings):
        news = runner.call(find_new_events, plan, unfinished)
        for event in news.events:
            resource = {
                "prefect.resource.id": f"buslake.device.{event['DeviceID']}",
                "buslake.event": event["EventName"],
            }
            runner.emit(f"buslake.event.{event['EventType'].lower()}", resource, event)
        runner.call(mark_events_sent, plan, news)
        derived += Counter({"emitted event": len(news.events)})
    runner.call(refresh_dashboard_tables, lake)
    runner.call(refresh_mapping, lake)
    return _summarise(plan, findings, derived)


def _decode(plan: Plan, runner: Runner, workers: int) -> Findings:
    findings = Findings()
    total, done, logs = sum(log.size for batch in plan.batches for log in batch.logs), 0, 0
    pending = sum(len(batch.logs) for batch in plan.batches)
    runner.progress(0, total or 1, f"{counted(pending, 'log')} to read")
    for batch, outcome in runner.map(decode_batch, plan.batches, workers):
        if isinstance(outcome, Exception):
            findings.failures.append(f"{batch}: {explain(outcome)}")
        else:
            findings.unknown += outcome.unknown
            findings.failures += outcome.failures
        done, logs = done + sum(log.size for log in batch.logs), logs + len(batch.logs)
        runner.progress(done, total or 1, f"{logs:,} of {counted(pending, 'log')}, {done / 1e6:,.0f} MB")
    if not total:
        runner.progress(1, 1, "nothing new to read")
    return findings


def _summarise(plan: Plan, findings: Findings, derived: Counter[str]) -> BacklogSummary:
    """Counts come from the lake's records, so they hold what was committed, however often a step was tried."""
    context = plan.context
    summary = BacklogSummary(context.lake.store.root, plan.selected, len(plan.batches), plan.earlier_rejects)
    summary.notices, summary.failures, summary.derived = list(plan.notices), findings.failures, dict(derived)
    snapshot = context.lake.log.head()
    counts = Counter(dict.fromkeys(COUNTS, 0))
    summary.logs_unchanged = plan.selected - plan.earlier_rejects
    for entry, planned in (pair for batch in plan.batches for pair in batch.logs.items()):
        source = snapshot.get(INPUTS, f"{context.root.rstrip('/')}/{entry.key}")
        if source is None or source == planned or source.run == context.run:
            summary.logs_unchanged -= 1
        if source and source.run == context.run:
            counts.update({name: int(source.counts.get(name, 0)) for name in COUNTS})
            summary.logs_decoded += "frames" in source.counts
            summary.duplicates += source.status == "duplicate"
            notes = summary.rejects if source.status in ("rejected", "partial") else summary.notices
            notes += [f"{entry.key}: {source.note}"] if source.note else []
    summary.counts, summary.unknown_identifiers = dict(counts), commonest_unknown(findings.unknown)
    summary.notices += unused_names(plan.rules, snapshot, summary.notices)
    if findings.unknown and not any(counts[name] for name in ("decoded", "ignored", "broken_transfers")):
        summary.no_match = likely_cause(context.library, findings.unknown)
    return summary
