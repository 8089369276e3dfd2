"""What a flow run's log shows: the library's own lines, and no traceback of an error that we foresaw."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import get_run_logger
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import CancelledRun, CrashedRun
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from buslake.errors import BuslakeError, SettingsError

FORESEEN = (BuslakeError, OSError)
_SAID_ALREADY = (
    "Finished in state Completed",
    "Crash detected! Execution was aborted by a termination signal",  # which is how a run is cancelled
    "Finished in state Crashed('Execution was aborted by a termination signal",
    f"Finished in state Failed('Task run encountered an exception {SettingsError.__name__}",
    f'Finished in state Failed("Task run encountered an exception {SettingsError.__name__}',
)

task_names: set[str] = set()
"""Of our tasks. The log lines of others are left alone."""


def _is_worth_showing(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if getattr(record, "task_name", None) in task_names:
        match record.args:
            case ("exception", cause, attempt, attempts, _) if isinstance(cause, FORESEEN):
                record.msg, record.args = "%s (retry %s of %s follows)", (cause, attempt, attempts)
        return not (isinstance(error, FORESEEN) or str(record.msg).startswith(_SAID_ALREADY))
    # The process of a served run takes any state but Completed for a surprise.
    is_afterthought = str(record.msg).startswith("Engine execution exited")
    return not (is_afterthought and isinstance(error, (*FORESEEN, CancelledRun, CrashedRun)))


logging.getLogger("prefect.flow_runs").addFilter(_is_worth_showing)
logging.getLogger("prefect.task_runs").addFilter(_is_worth_showing)


def _flow_run_id() -> Any:
    if task := TaskRunContext.get():
        return task.task_run.flow_run_id
    flow = FlowRunContext.get()
    return flow and flow.flow_run and flow.flow_run.id


@contextmanager
def forwarding_library_log() -> Iterator[None]:
    """Send what the library logs to the current flow run, also from threads that know nothing of Prefect."""
    this_run = _flow_run_id()

    def claim(record: logging.LogRecord) -> bool:
        record.flow_run_id = _flow_run_id() or this_run
        return bool(record.flow_run_id == this_run)  # type: ignore[attr-defined]

    handler = APILogHandler()
    handler.addFilter(claim)
    library = logging.getLogger("buslake")
    library.setLevel(library.level or logging.INFO)
    library.addHandler(handler)
    try:
        yield
    finally:
        library.removeHandler(handler)


class Display:
    """Something that a run shows through Prefect's API. A fault in that is logged, and the work goes on."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._is_failing = False

    @contextmanager
    def updating(self, retries: int) -> Iterator[None]:
        """The work waits during the retries, so give few to what is soon shown anew. A lasting fault is logged once."""
        try:
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: retries}):
                yield
        except Exception as error:  # a proxy may answer with anything, and drawing may fail too
            if not self._is_failing:
                reason = str(error).partition("\n")[0] or repr(error)
                get_run_logger().warning("%s could not be shown: %s", self._what, reason)
            self._is_failing = True
        else:
            self._is_failing = False
