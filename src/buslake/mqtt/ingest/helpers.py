"""Threads that share the work of one batch, so that a large file alone uses several cores."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, Self, TypeVar

from buslake.settings import core_count

P = ParamSpec("P")
R = TypeVar("R")

_CORES = core_count()
_THREADS = 3
_at_work: set["Helpers"] = set()


class Helpers(ThreadPoolExecutor):
    """Use it in a `with` block. No work goes on after that, even if it ends in an error.

    While every core has a batch of its own, work is done at once on the caller's thread. That is quicker
    and takes less memory.
    """

    def __init__(self) -> None:
        super().__init__(min(_THREADS, _CORES), thread_name_prefix="buslake-helper")

    def __enter__(self) -> Self:
        _at_work.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        _at_work.discard(self)
        self.shutdown(cancel_futures=True)

    def submit(self, work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        if len(_at_work) < _CORES:
            return super().submit(work, *args, **kwargs)
        done: Future[R] = Future()
        done.set_result(work(*args, **kwargs))
        return done
