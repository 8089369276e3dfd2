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
from buslake.deployments.catalog import Offer, ServeSettings

_POLL_S = 1
_MAX_RUNS = 16


def serve(offers: Sequence[Offer], settings: ServeSettings) -> None:
    """Serve until Ctrl-C or SIGTERM, which cancel the runs and pause the schedules."""
    deployments = [deployment(offer, settings) for offer in offers]
    asyncio.run(_serve(offers, deployments))


def deployment(offer: Offer, settings: ServeSettings) -> RunnerDeployment:
    schedules = [Cron(offer.cron, timezone="UTC")] if offer.cron else []
    if offer.every_min:
        schedules.append(
            Interval(timedelta(minutes=offer.every_min), anchor_date=datetime(2026, 1, 1, tzinfo=UTC))
        )
    limit, triggers = None, []
    if schedules:  # a run that comes due while the last one is busy has nothing to add
        limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    if offer.kept_running:
        limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE)
        restart = DeploymentEventTrigger(
            name="restart-live-capture",
            expect={"prefect.flow-run.Crashed", "prefect.flow-run.Failed"},
            match_related={"prefect.resource.role": "deployment", "prefect.resource.name": offer.name},
            schedule_after=timedelta(seconds=settings.restart_capture_after_s),
        )
        triggers.append(restart)
    made: RunnerDeployment = getattr(flows, offer.flow).to_deployment(
        name=offer.name,
        parameters={"settings": offer.parameters},
        schedules=schedules,
        concurrency_limit=limit,
        triggers=triggers,
        tags=["buslake"],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    return made


async def _serve(offers: Sequence[Offer], deployments: Sequence[RunnerDeployment]) -> None:
    runner = Runner(
        name="buslake",
        query_seconds=_POLL_S,
        prefetch_seconds=_POLL_S,
        limit=_MAX_RUNS,
        pause_on_shutdown=True,
    )
    async with get_client() as client:
        for offer, made in zip(offers, deployments, strict=True):
            identifier = await runner.aadd_deployment(made)
            if offer.kept_running or offer.every_min:  # they need not wait for their first turn
                await client.create_flow_run_from_deployment(identifier)
    print(
        f"Serving {len(offers)} deployments. The UI is at {get_current_settings().ui_url}",
        file=sys.stderr,
        flush=True,
    )
    await runner.start()
