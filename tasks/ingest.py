"""The tasks of `metadata_ingest`."""

from buslake.jobs import ingest
from buslake.jobs.summaries.base import counted
from buslake.tasks.runner import step_task

plan_ingest = step_task(
    ingest.plan_ingest,
    lambda plan: f"{counted(sum(map(len, plan.batches)), 'file')} to read, {plan.unchanged:,} unchanged",
)
load_trials = step_task(
    ingest.load_trials,
    lambda counts: f"{counted(counts.messages, 'message')} from {counted(counts.loaded, 'file')}",
    warn=lambda counts: [*(f"set aside {problem}" for problem in counts.problems), *counts.failures],
)
