"""Stopping on a signal, and child processes that only their parent stops and that never outlive it."""

import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any


def on_stop_signals(stop: Callable[[], object]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda *_: stop())


class _Lossy(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlive_log_reader() -> None:
    """Drop what is logged once the pipe or terminal is gone. Call this before Prefect is imported.

    Its log handler would exit instead, and in `buslake serve 2>&1 | tee log` Ctrl-C ends the reader first.
    """
    stream = io.BufferedWriter(_Lossy(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(stream, errors="backslashreplace", line_buffering=True)


def start_module(
    module: str, argument: object, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Call a module's `main` in a child. It has a session of its own, so Ctrl-C does not reach it."""
    command = [sys.executable, "-m", "buslake.deployments.child", module, str(argument)]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True)


def exit_with_parent() -> None:
    """End this process at once when its input closes, which happens however the parent dies."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="buslake-parent", daemon=True).start()
