"""The tasks of `metadata_ingest`."""

from buslake.jobs import ingest
from buslake.tasks.runner import step_task

plan_ingest = step_task(
    ingest.plan_ingest,
    lambda plan: f"{sum(map(len, plan.batches)):,} files to read, {plan.unchanged:,} unchanged",
)
load_trials = step_task(
    ingest.load_trials,
    lambda counts: f"{counts.messages:,} messages from {counts.loaded:,} files",
)
