"""Which errors are worth another attempt, and how long to wait before each."""

import errno
import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from buslake.errors import BuslakeError, TransientError

RETRY_DELAYS_S = (0.2, 1.0, 3.0, 8.0)

R = TypeVar("R")
T = TypeVar("T")

logger = logging.getLogger("buslake")


class _FullDisk:
    """A full disk gets one round of retries in a process, and not one for each of a job's many steps."""

    since = last_seen = -math.inf

    @classmethod
    def may_pass(cls) -> bool:
        now = time.monotonic()
        if now - cls.last_seen > 60:
            cls.since = now
        cls.last_seen = now
        return now - cls.since <= sum(RETRY_DELAYS_S) / 2  # the jitter may halve the delays


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_transient(error: BaseException) -> bool:
    """Whether trying again may help: storage, network and brokers, but never a bad file or setting."""
    if is_disk_full(error):
        return _FullDisk.may_pass()
    return isinstance(error, TransientError | OSError) and not isinstance(error, PermissionError)


def with_retries(name: str, attempt: Callable[[], R]) -> R:
    """Call `attempt` until it gives a result, a lasting error, or one transient error too many."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            # Writers that meet try again at once. Only a fault that lasts is worth the user's notice.
            logger.log(
                logging.WARNING if delay_s > 1 else logging.INFO, "%s will be tried again: %s", name, error
            )
            time.sleep(delay_s * random.uniform(0.5, 1.5))
    return attempt()


def load_isolated(inputs: Sequence[T], load: Callable[[Sequence[T]], dict[T, Exception]]) -> dict[T, str]:
    """Load a batch so that one bad input costs only itself. Returns why each that is not loaded failed.

    `load` commits the inputs that it can read and returns the errors of the others, which are tried
    again if they can pass. If it raises an error that we did not foresee, the batch is halved until the
    input is found. A fault of the lake is raised only while nothing is committed, for the step's retry.
    """

    def attempt(some: Sequence[T], is_first: bool) -> dict[T, Exception]:
        try:
            return load(some)
        except (BuslakeError, OSError) as error:
            if is_first:
                raise
            return dict.fromkeys(some, error)
        except Exception as error:
            if len(some) == 1:
                return {some[0]: error}
            return attempt(some[: len(some) // 2], False) | attempt(some[len(some) // 2 :], False)

    errors = attempt(inputs, True)
    for delay_s in RETRY_DELAYS_S:
        if again := [item for item, error in errors.items() if is_transient(error)]:
            time.sleep(delay_s * random.uniform(0.5, 1.5))
            errors = {item: error for item, error in errors.items() if not is_transient(error)}
            errors |= attempt(again, False)
    return {item: explain(error) for item, error in errors.items()}


def explain(error: Exception) -> str:
    """An error in words for a summary. One that we did not foresee is logged with its traceback."""
    if isinstance(error, BuslakeError | OSError):
        return str(error)
    logger.error("unexpected error", exc_info=error)
    return repr(error)
