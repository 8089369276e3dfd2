"""Bringing the bytes of logs to the threads that decode them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from buslake.can.logs.containers import MAX_LOG_BYTES
from buslake.errors import BadInputError
from buslake.storage.base import Entry, Store

_pools: dict[int, ThreadPoolExecutor] = {}
_pools_lock = threading.Lock()


def decoder_pool(workers: int) -> ThreadPoolExecutor:
    """The threads that decode, which all batches share.

    Only they hold frames, which bounds the memory. More batches are under way, but they wait on storage.
    """
    with _pools_lock:  # batches start at the same instant, and each must not make a pool of its own
        if workers not in _pools:
            _pools[workers] = ThreadPoolExecutor(workers, thread_name_prefix="buslake-decoder")
        return _pools[workers]


def read_logs(store: Store, entries: Sequence[Entry]) -> Iterator[Callable[[], bytes]]:
    """For each log in turn, a call that gives its bytes. On a network the first are fetched at once."""
    reads = store.read_ahead([entry for entry in entries if entry.size <= MAX_LOG_BYTES])
    return (next(reads) if entry.size <= MAX_LOG_BYTES else _too_large for entry in entries)


def _too_large() -> bytes:
    raise BadInputError(f"it is larger than the limit of {MAX_LOG_BYTES >> 30} GiB for one log")
