"""Trial files into the lake: plan, load each batch, refresh the mapping."""

from dataclasses import dataclass
from typing import NamedTuple

from buslake.errors import BuslakeError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summary import Summary, counted, first_few
from buslake.lake.lake import Lake
from buslake.mqtt.ingest import planning as inputs
from buslake.mqtt.ingest.counts import Tally
from buslake.mqtt.settings import IngestSettings


@dataclass
class IngestSummary(Tally, Summary):
    unchanged_rejects: int = 0
    unfinished: int = 0
    """Files whose batch failed on storage. The next run takes them again."""

    @property
    def failed(self) -> bool:
        return bool(self.problems)

    def lines(self) -> list[str]:
        others = [
            (self.replaced, "replaced"),
            (self.unchanged, "unchanged"),
            (self.duplicates, "already held under another path"),
            (self.rejected_files, "set aside"),
            (self.unfinished, "left for the next run"),
        ]
        first = f"Loaded {counted(self.messages, 'message')} from {counted(self.loaded, 'file')}"
        first += "".join(f"; {counted(number, 'file')} {what}" for number, what in others if number)
        if self.rejected_lines:
            first += f"; {counted(self.rejected_lines, 'line')} set aside"
        lines = [first + "."]
        if self.recovered:
            lines.append(f"Recovered data from error.data in {counted(self.recovered, 'message')}.")
        if self.unchanged_rejects:
            lines.append(f"Still in meta.rejects: all or part of {counted(self.unchanged_rejects, 'file')}.")
        if self.problems:
            lines += ["Set aside (see meta.rejects):", *first_few(self.problems)]
        if self.notices:
            lines += ["Notices:", *first_few(self.notices)]
        return lines


class Batch(NamedTuple):
    lake: Lake
    files: list[inputs.TrialFile]


def plan_ingest(lake: Lake, paths: list[str]) -> inputs.Plan:
    """Find the trial files that are new or changed, and group them into batches."""
    return inputs.plan(lake, paths)


def load_trials(batch: Batch) -> Tally:
    """Read a batch of trial files and commit their messages, typed rows and rejects together."""
    from buslake.mqtt.ingest.batch import load  # a run with nothing to do is spared Arrow and Numba

    return load(*batch)


def run(settings: IngestSettings, runner: Runner) -> IngestSummary:
    lake = Lake.shared(settings.lake)
    plan = runner.call(plan_ingest, lake, settings.paths)
    summary = IngestSummary(unchanged=plan.unchanged, unchanged_rejects=plan.unchanged_rejects)
    _load(plan, lake, settings, runner, summary)
    if summary.replaced:  # copies of the replaced content now have to stand for it
        _load(runner.call(plan_ingest, lake, []), lake, settings, runner, summary)
    runner.call(refresh_mapping, lake)
    return summary


def _load(
    plan: inputs.Plan, lake: Lake, settings: IngestSettings, runner: Runner, summary: IngestSummary
) -> None:
    batches = [Batch(lake, files) for files in plan.batches]
    done, total = 0, sum(map(len, plan.batches))
    for batch, outcome in runner.map(load_trials, batches, settings.pool_size):
        if isinstance(outcome, Tally):
            summary.add(outcome)
        elif isinstance(outcome, BuslakeError | OSError):
            summary.unfinished += len(batch.files)
            summary.problems += [f"{file.path}: not loaded: {outcome}" for file in batch.files]
        else:
            raise outcome
        done += len(batch.files)
        runner.progress(done, total, f"{done:,} of {counted(total, 'file')}")
