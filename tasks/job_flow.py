"""What every flow does around its job: check the settings, name the run, and report however it ends."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast, get_type_hints

from prefect import Flow, flow
from prefect.exceptions import TerminationSignal
from prefect.runtime import deployment, flow_run
from prefect.states import Failed
from pydantic import ValidationError

from buslake import forms
from buslake.errors import JobFailedError, SettingsError
from buslake.jobs.summaries.base import Summary
from buslake.settings import Settings
from buslake.tasks import run_names
from buslake.tasks.endings import WRONG_SETTINGS, ended_by_signal
from buslake.tasks.report import Report
from buslake.tasks.run_log import FORESEEN, forwarding_library_log
from buslake.tasks.runner import current_runner

M = TypeVar("M", bound=Settings)
S = TypeVar("S", bound=Summary)


class FlowFailedError(JobFailedError):
    """Ends a flow run as Failed, and carries its summary to a caller in the same process."""

    summary: Summary


def job_flow(name: str, run_name: str, artifact: str) -> Callable[[Callable[[M], S]], Flow[..., S]]:
    """Like `prefect.flow`, for a function from settings to a summary, which becomes the artifact of that key."""

    def decorate(function: Callable[[M], S]) -> Flow[..., S]:
        model: type[M] = get_type_hints(function)["settings"]

        def name_run() -> str:
            try:
                work = run_name.format(settings=_validated(model, flow_run.parameters.get("settings")))
            except SettingsError:
                work = f"{name} with wrong settings"
            is_automatic = {"auto-scheduled", "auto-started"} & set(flow_run.tags)
            return run_names.run_name(flow_run.name or "", work, bool(deployment.id) and not is_automatic)

        @wraps(function)
        def run(settings: M) -> S:
            with forwarding_library_log():
                return cast(S, _run_and_report(function, model, settings, Report(artifact, model)))

        # Prefect's own check of parameters would answer a mistake with a traceback.
        return flow(name=name, flow_run_name=name_run, validate_parameters=False)(run)

    return decorate


def summary_of(flow: Flow[..., Any], settings: Settings) -> Summary:
    """Run a flow and return its summary, whether it ends Completed or Failed."""
    try:
        summary: Summary = flow(settings)
    except FlowFailedError as error:
        return error.summary
    return summary


def _validated(model: type[M], given: object) -> M:
    try:
        return model.model_validate(given or {})
    except ValidationError as error:
        raise SettingsError("\n".join(forms.problems(error, model))) from None


def _run(job: Callable[[M], Summary], settings: M) -> Summary:
    try:
        return job(settings)
    except ValueError as error:  # as Prefect fails if a signal comes while it makes a task run
        if isinstance(error.__context__, TerminationSignal | KeyboardInterrupt):
            raise error.__context__ from None
        raise


def _run_and_report(job: Callable[[M], Summary], model: type[M], given: object, report: Report) -> object:
    """Returning a state, unlike raising, logs no traceback. A caller of the flow still gets the state's error."""
    current_runner.set(None)  # here, since Dask pickles what the flow's own function names
    try:
        settings = _validated(model, given)
        report.begin(settings)
        summary = _run(job, settings)
    except SettingsError as error:
        return Failed(message=report.failure(WRONG_SETTINGS, error), data=error)
    except FORESEEN as error:
        return Failed(message=report.failure("Failed: ", error), data=error)
    except Exception as error:
        report.failure(f"Failed with an unforeseen {type(error).__name__}: ", error)
        raise
    except (TerminationSignal, KeyboardInterrupt):
        state = ended_by_signal()
        report.interruption("Cancelled" if state.is_cancelled() else "Stopped")
        if deployment.id:
            return state
        raise
    outcome = report.summary(summary)
    if not summary.failed:
        return summary
    failure = FlowFailedError(outcome)
    failure.summary = summary
    return Failed(message=outcome, data=failure)
