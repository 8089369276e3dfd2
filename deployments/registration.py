"""Putting the deployments on the server, and making their first runs."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import cast
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Interval
from prefect.types.entrypoint import EntrypointType

from buslake import flows
from buslake.deployments.catalog import DeploymentPlan
from buslake.deployments.runs import AUTO_STARTED, active_runs, due_runs, start_now
from buslake.version import VERSION


def register(client: SyncPrefectClient, plan: DeploymentPlan) -> UUID:
    """Create or update a deployment. One that the user has paused stays paused."""
    flow = getattr(flows, plan.flow)
    schedules = [Cron(plan.cron, timezone="UTC")] if plan.cron else []
    if plan.every_min:
        schedules.append(
            Interval(timedelta(minutes=plan.every_min), anchor_date=datetime(2026, 1, 1, tzinfo=UTC))
        )
    # A run that comes due while the last one is busy has nothing to add.
    one_at_a_time = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    deployment = flow.to_deployment(
        name=plan.name,
        parameters={"settings": plan.parameters},
        schedules=schedules,
        paused=_is_paused_by_user(client, f"{flow.name}/{plan.name}"),
        concurrency_limit=one_at_a_time if schedules or plan.kept_running else None,
        tags=["buslake"],
        version=VERSION,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    return cast(UUID, deployment.apply())


def _is_paused_by_user(client: SyncPrefectClient, name: str) -> bool:
    try:
        found = client.read_deployment_by_name(name)
    except ObjectNotFound:
        return False
    # Version 0.1 paused them all whenever it stopped. Its deployments have a hash for their version.
    return found.paused and "." in (found.version or "")


def catch_up(client: SyncPrefectClient, plans: Mapping[UUID, DeploymentPlan]) -> None:
    """Start one run of each schedule that has a period or has missed its turn, unless it is paused or busy.

    It stands for all the runs that came due while nothing served them, whose settings may be out of date.
    """
    missed = set()
    ours = {"any_": ["auto-scheduled", AUTO_STARTED]}
    while late := due_runs(client, plans, tags=ours, start_time={"is_null_": True}):  # not retried or resumed
        for run in late:
            missed.add(run.deployment_id)
            client.delete_flow_run(run.id)
    busy = {run.deployment_id for run in active_runs(client, plans)}
    for key, plan in plans.items():
        if (plan.every_min or key in missed) and key not in busy:
            found = client.read_deployment(key)
            if not found.paused and any(schedule.active for schedule in found.schedules):
                start_now(client, key)
