"""Finding and making the flow runs of our deployments."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound

AUTO_STARTED = "auto-started"


def find_runs(
    client: SyncPrefectClient, deployments: Collection[UUID], limit: int | None = None, **criteria: object
) -> list[FlowRun]:
    which = FlowRunFilter.model_validate({"deployment_id": {"any_": list(deployments)}, **criteria})
    return client.read_flow_runs(flow_run_filter=which, sort=FlowRunSort.EXPECTED_START_TIME_ASC, limit=limit)


def active_runs(client: SyncPrefectClient, deployments: Collection[UUID]) -> list[FlowRun]:
    """Those that somebody has taken, and that hold their deployment's slot."""
    return find_runs(client, deployments, state={"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}})


def due_runs(client: SyncPrefectClient, deployments: Collection[UUID], **criteria: object) -> list[FlowRun]:
    """Prefect's own call for this writes to the database each time, which can make other requests fail."""
    due = {"next_scheduled_start_time": {"before_": datetime.now(UTC)}}
    return find_runs(client, deployments, None, state={"type": {"any_": ["SCHEDULED"]}}, **due, **criteria)


def state_of(client: SyncPrefectClient, run_id: UUID) -> State[Any] | None:
    """None if the run was deleted."""
    try:
        return client.read_flow_run(run_id).state
    except ObjectNotFound:
        return None


def start_now(client: SyncPrefectClient, deployment: UUID) -> UUID:
    return client.create_flow_run_from_deployment(deployment, tags=[AUTO_STARTED]).id
