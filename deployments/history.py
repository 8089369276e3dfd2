"""Deleting old runs from Prefect's database.

Prefect's own vacuum would also delete the runs of the user's other flows.
"""

from collections.abc import Collection
from datetime import datetime
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter, TaskRunFilter

from buslake.deployments.runs import find_runs

_AT_A_TIME = 20


def delete_some_history(client: SyncPrefectClient, deployments: Collection[UUID], before: datetime) -> bool:
    """Delete a few of the runs that ended before a time. Returns whether there may be more.

    Their task runs and logs go with them. A capture that goes on for months loses its old task runs.
    """
    runs = find_runs(client, deployments, _AT_A_TIME, end_time={"before_": before})
    for run in runs:
        which = FlowRunFilter.model_validate({"id": {"any_": [run.id]}})
        while artifacts := client.read_artifacts(flow_run_filter=which):
            for artifact in artifacts:
                client.delete_artifact(artifact.id)
        client.delete_flow_run(run.id)
    tasks = client.read_task_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": list(deployments)}}),
        flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING"]}}}),
        task_run_filter=TaskRunFilter.model_validate({"end_time": {"before_": before}}),
        limit=_AT_A_TIME,
    )
    for task in tasks:
        client.delete_task_run(task.id)
    return _AT_A_TIME in (len(runs), len(tasks))
