"""How a job's steps are run. This runner calls them directly; `buslake.tasks` runs them as Prefect tasks."""

import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import ParamSpec, TypeVar

from buslake.errors import BuslakeError, TransientError

RETRY_DELAYS_S = (0.2, 1.0, 3.0, 8.0)

P = ParamSpec("P")
U = TypeVar("U")
R = TypeVar("R")

Progress = Callable[[float, float | None, str], None]
"""Takes the work done, the work in all if it is known, and a few words on where the job stands."""

logger = logging.getLogger("buslake")


def is_transient(error: BaseException) -> bool:
    """Whether trying again may help: storage, network and brokers, but never a bad file or setting."""
    return isinstance(error, TransientError | OSError) and not isinstance(error, PermissionError)


def explain(error: Exception) -> str:
    """A failed step's error for a summary. One that we did not foresee is logged with its traceback."""
    if isinstance(error, BuslakeError | OSError):
        return str(error)
    logger.error("a step failed unexpectedly", exc_info=error)
    return repr(error)


class Runner:
    """Steps are module-level functions that are safe to run twice, on arguments that pickle."""

    def __init__(self, show: Progress | None = None) -> None:
        self._show = show

    def call(self, step: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a step on this thread, with retries."""
        for attempt in itertools.count():
            try:
                return step(*args, **kwargs)
            except Exception as error:
                if not is_transient(error) or attempt == len(RETRY_DELAYS_S):
                    raise
                logger.info("%s will be tried again: %s", step.__name__, error)
                time.sleep(RETRY_DELAYS_S[attempt] * random.uniform(0.5, 1.5))
        raise AssertionError("unreachable")

    def map(
        self, step: Callable[[U], R], units: Sequence[U], workers: int
    ) -> Iterator[tuple[U, R | Exception]]:
        """Run a step on each unit, `workers` at a time, and yield each result or final error as it comes."""
        pool = ThreadPoolExecutor(workers, thread_name_prefix="buslake-worker")
        try:
            futures = {pool.submit(self.call, step, unit): unit for unit in units}
            for future in as_completed(futures):
                try:
                    outcome: R | Exception = future.result()
                except Exception as error:
                    outcome = error
                yield futures.pop(future), outcome
        finally:
            pool.shutdown(cancel_futures=True)

    def progress(self, done: float, total: float | None, text: str) -> None:
        if self._show:
            self._show(done, total, text)

    def emit(self, event: str, resource: Mapping[str, str], payload: Mapping[str, object]) -> None:
        """Announce something that automations may act on. Without Prefect it is only logged."""
        logger.info("%s %s", event, dict(payload))
