"""Ctrl-C and SIGTERM as a request to stop, which the capture honours between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the signals set. A handler that someone else had installed runs when the block ends.

    That is how Prefect still learns of a cancellation, after the last commit. A second Ctrl-C
    interrupts at once.
    """
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    received: set[int] = set()

    def request(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)
        # The interrupted code may hold the event's lock, so another thread has to take it.
        threading.Thread(target=stop.set).start()

    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signal.SIGTERM in received and callable(previous[signal.SIGTERM]):
        signal.raise_signal(signal.SIGTERM)
