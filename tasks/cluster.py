"""Reaching the Dask cluster that a flow's settings name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from prefect.task_runners import TaskRunner

from buslake.errors import SettingsError, TransientError


def check(address: str) -> None:
    """Refuse what can never work, before the job touches the lake."""
    try:
        import prefect_dask  # noqa: F401
        from distributed.comm.addressing import resolve_address
    except ImportError:
        raise SettingsError("dask: it needs buslake's dask extra: pip install '.[dask]'") from None
    try:
        with suppress(OSError):  # a host that is unknown now may be there when it is needed
            resolve_address(address)
    except ValueError:
        raise SettingsError(
            f"dask: {address!r} is not a scheduler's address; give one such as tcp://host:8786, or none"
        ) from None


@contextmanager
def connected(address: str) -> Iterator[TaskRunner[Any]]:
    from prefect_dask import DaskTaskRunner

    with ExitStack() as stack:
        try:
            pool = stack.enter_context(DaskTaskRunner(address=address))
            pool.client  # noqa: B018  # connects, which would else be left to the first task
        except OSError as error:
            raise TransientError(f"dask: {error}; check the address, and that the scheduler runs") from None
        yield pool
