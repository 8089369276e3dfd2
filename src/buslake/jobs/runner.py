"""How a job's steps are run. This runner calls them directly; `buslake.tasks` runs them as Prefect tasks."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, ParamSpec, TypeVar

from buslake.errors import SettingsError
from buslake.jobs.summaries.base import Summary
from buslake.retries import explain, with_retries

P = ParamSpec("P")
U = TypeVar("U")
R = TypeVar("R")

Progress = Callable[[float, float | None, str], None]
"""Takes the work done, the work in all if it is known, and a few words on where the job stands."""

logger = logging.getLogger("buslake")


class Announcement(NamedTuple):
    """An event for Prefect."""

    name: str
    resource: dict[str, str]
    payload: dict[str, object]


class Runner:
    """Steps are module-level functions that are safe to run twice, on arguments that pickle."""

    def __init__(self, show: Progress | None = None) -> None:
        self._show = show
        self.so_far: Callable[[], Summary | None] = lambda: None
        """A job sets this, so that its work can be summed up if it is cut short."""

    def call(self, step: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a step on this thread, with retries."""
        return with_retries(step.__name__, partial(step, *args, **kwargs))

    def map(
        self, step: Callable[[U], R], units: Sequence[U], workers: int, failures: list[str]
    ) -> Iterator[tuple[U, R | None]]:
        """Run a step on each unit, `workers` at a time, and yield each unit with its result as it ends.

        A unit that fails for good costs only itself: its result is None, and `failures` gets a line
        with the unit's `str` and the error.
        """
        for unit, result in self._run_all(step, units, workers):
            outcome = None
            with self.reporting(str(unit), failures):
                outcome = result()
            yield unit, outcome

    @contextmanager
    def reporting(self, work: str, failures: list[str]) -> Iterator[None]:
        """Turn an error of some work into a line of `failures`, so that the job goes on to its summary."""
        try:
            yield
        except Exception as error:
            failures.append(f"{work}: {explain(error)}")

    def _run_all(
        self, step: Callable[[U], R], units: Sequence[U], workers: int
    ) -> Iterator[tuple[U, Callable[[], R]]]:
        """Each unit as it ends, with a call that gives its result or raises its error."""
        pool = ThreadPoolExecutor(workers, thread_name_prefix="buslake-worker")
        try:
            futures = {pool.submit(self.call, step, unit): unit for unit in units}
            for future in as_completed(futures):
                yield futures.pop(future), future.result
        finally:
            pool.shutdown(cancel_futures=True)

    def secret(self, reference: str, described: str) -> str:
        """Look up `env:NAME` or `block:NAME`. An error calls it `described`, since NAME may be a mistyped secret."""
        kind, _, name = reference.partition(":")
        if kind == "block":
            return self._read_block(name, described)
        if name not in os.environ:
            raise SettingsError(
                f"the secret is to come from the environment variable {described}, which is not set; "
                "set it where buslake runs"
            )
        return os.environ[name]

    def _read_block(self, name: str, described: str) -> str:
        raise SettingsError(
            f"the Secret block {described} needs Prefect; add --prefect, or name an environment variable instead"
        )

    def last_words(self, text: str) -> None:
        """Tell the user of a job that is being stopped. A flow has its summary for that."""
        logger.warning("%s", text)

    def progress(self, done: float, total: float | None, text: str) -> None:
        if self._show:
            self._show(done, total, text)

    def emit(self, announcements: Sequence[Announcement]) -> None:
        """Deliver what automations may act on, or raise. Without Prefect it is only logged."""
        for name, _, payload in announcements:
            logger.info("%s %s", name, payload)
