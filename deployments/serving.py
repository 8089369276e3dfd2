"""Registering the deployments and running their flow runs."""

import asyncio
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.runner import Runner
from prefect.schedules import Cron, Interval
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from buslake import flows
from buslake.deployments.catalog import DeploymentPlan, ServeSettings

_POLL_S = 1
_MAX_RUNS = 16


def serve(plans: Sequence[DeploymentPlan], settings: ServeSettings) -> None:
    """Serve until Ctrl-C or SIGTERM, which cancel the runs and pause the schedules."""
    deployments = [deployment(plan, settings) for plan in plans]
    asyncio.run(_serve(plans, deployments))


def deployment(plan: DeploymentPlan, settings: ServeSettings) -> RunnerDeployment:
    schedules = [Cron(plan.cron, timezone="UTC")] if plan.cron else []
    if plan.every_min:
        schedules.append(
            Interval(timedelta(minutes=plan.every_min), anchor_date=datetime(2026, 1, 1, tzinfo=UTC))
        )
    limit = None
    triggers = []
    if schedules:  # a run that comes due while the last one is busy has nothing to add
        limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    if plan.kept_running:
        limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE)
        restart = DeploymentEventTrigger(
            name="restart-live-capture",
            expect={"prefect.flow-run.Crashed", "prefect.flow-run.Failed"},
            match_related={"prefect.resource.role": "deployment", "prefect.resource.name": plan.name},
            schedule_after=timedelta(seconds=settings.restart_capture_after_s),
        )
        triggers.append(restart)
    made: RunnerDeployment = getattr(flows, plan.flow).to_deployment(
        name=plan.name,
        parameters={"settings": plan.parameters},
        schedules=schedules,
        concurrency_limit=limit,
        triggers=triggers,
        tags=["buslake"],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    return made


async def _serve(plans: Sequence[DeploymentPlan], deployments: Sequence[RunnerDeployment]) -> None:
    runner = Runner(
        name="buslake",
        query_seconds=_POLL_S,
        prefetch_seconds=_POLL_S,
        limit=_MAX_RUNS,
        pause_on_shutdown=True,
    )
    async with get_client() as client:
        for plan, made in zip(plans, deployments, strict=True):
            identifier = await runner.aadd_deployment(made)
            if plan.kept_running or plan.every_min:  # they need not wait for their first turn
                await client.create_flow_run_from_deployment(identifier)
    print(
        f"Serving {len(plans)} deployments. The UI is at {get_current_settings().ui_url}",
        file=sys.stderr,
        flush=True,
    )
    await runner.start()
