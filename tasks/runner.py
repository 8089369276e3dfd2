"""Runs a job's steps as Prefect tasks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast
from uuid import UUID

from prefect import Task, get_client, get_run_logger, task
from prefect.artifacts import create_progress_artifact
from prefect.blocks.system import Secret
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import as_completed
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from buslake.errors import SettingsError
from buslake.jobs.runner import Announcement, Runner
from buslake.jobs.summaries.base import printable
from buslake.retries import RETRY_DELAYS_S, is_transient
from buslake.tasks import cluster
from buslake.tasks.events import deliver
from buslake.tasks.markdown import escape
from buslake.tasks.run_log import Display, task_names

_UNIT_CHARACTERS = 60

current_runner: "ContextVar[FlowRunner | None]" = ContextVar("runner", default=None)
"""That of the flow run, for its report."""

P = ParamSpec("P")
U = TypeVar("U")
R = TypeVar("R")


@dataclass(frozen=True)
class StepTask:
    step: Callable[..., Any]
    task: Task[..., Any]


def _worth_retrying(task: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    return isinstance(error, BaseException) and is_transient(error)


def step_task(
    step: Callable[..., R], say: Callable[[R], str], warn: Callable[[R], Iterable[str]] = lambda _: ()
) -> StepTask:
    """Make a retriable task of a step, under the step's name. `say` and `warn` make its result lines of the log."""
    name = step.__name__.replace("_", "-")
    task_names.add(name)

    def run(call: partial[R], unit: str = "") -> R:
        result = call()
        for problem in warn(result):
            get_run_logger().warning("%s", printable(problem))
        get_run_logger().info("%s", printable(say(result)))
        return result

    return StepTask(
        step,
        task(
            name=name,
            task_run_name=name + "{unit}",
            description=step.__doc__,
            retries=len(RETRY_DELAYS_S),
            retry_delay_seconds=list(RETRY_DELAYS_S),
            retry_jitter_factor=0.5,
            retry_condition_fn=_worth_retrying,
            cache_policy=NO_CACHE,
            persist_result=False,
        )(run),
    )


def redraw(artifact: UUID, data: object, description: str) -> None:
    """Prefect's own call for this would store each version again, in an event."""
    with get_client(sync_client=True) as client:
        update = {"data": data, "description": description}
        client.request("PATCH", "/artifacts/{id}", json=update, path_params={"id": artifact})


def _label(unit: object) -> str:
    text = printable(str(unit)).removeprefix("device ")
    return " " + (text if len(text) <= _UNIT_CHARACTERS else f"…{text[-_UNIT_CHARACTERS:]}")


class FlowRunner(Runner):
    """Use it inside a flow run, with the task of every step that the job calls, in the order of the job."""

    progress_every_s = 2.0

    def __init__(self, *tasks: StepTask, dask: str | None = None) -> None:
        super().__init__()
        self._tasks = {entry.step: entry.task for entry in tasks}
        self._dask = dask
        if dask:
            cluster.check(dask)
        self._artifact: UUID | None = None
        self._progress = Display("The progress")
        self._unshown: tuple[float, str] | None = None
        self._progress_due = 0.0
        current_runner.set(self)

    def call(self, step: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        # Prefect searches containers for futures, which is slow for a large plan, but not a partial.
        return cast(R, self._task_of(step)(partial(step, *args, **kwargs)))

    def _run_all(
        self, step: Callable[[U], R], units: Sequence[U], workers: int
    ) -> Iterator[tuple[U, Callable[[], R]]]:
        if not units:
            return
        with self._pool(workers) as pool:
            futures = {
                pool.submit(self._task_of(step), {"call": partial(step, unit), "unit": _label(unit)}): unit
                for unit in units
            }
            for future in as_completed(list(futures)):
                yield futures[future], future.result

    def _read_block(self, name: str, described: str) -> str:
        # This is no task, so that a secret is never a task's result.
        try:
            return str(Secret.load(name, _sync=True).get())  # type: ignore[call-arg, union-attr]
        except ValueError:
            raise SettingsError(
                f"the Secret block {described} is not on this Prefect server; create it under Blocks"
            ) from None

    def last_words(self, text: str) -> None:
        pass

    def progress(self, done: float, total: float | None, text: str) -> None:
        self._unshown = (100 * done / total if total else 0.0, text)
        if time.monotonic() >= self._progress_due:
            self.show_progress()

    def show_progress(self, retries: int = 0) -> None:
        if not self._unshown:
            return
        percent, text = round(self._unshown[0], 1), escape(self._unshown[1])
        with self._progress.updating(retries):
            if self._artifact is None:
                self._artifact = cast(UUID, create_progress_artifact(percent, "progress", text))
            else:
                redraw(self._artifact, percent, text)
            self._unshown = None
        self._progress_due = time.monotonic() + self.progress_every_s

    def emit(self, announcements: Sequence[Announcement]) -> None:
        deliver(announcements)

    def _task_of(self, step: Callable[..., Any]) -> Task[..., Any]:
        if step not in self._tasks:
            raise LookupError(
                f"the step {step.__name__} has no task in this flow; list one in its FlowRunner"
            )
        return self._tasks[step]

    def _pool(self, workers: int) -> AbstractContextManager[TaskRunner[Any]]:
        return cluster.connected(self._dask) if self._dask else ThreadPoolTaskRunner(max_workers=workers)
