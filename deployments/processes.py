"""Stopping on a signal, and child processes that only their parent stops and that never outlive it."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping


def on_stop_signals(stop: Callable[[], object]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda *_: stop())


def start_module(module: str, argument: object, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Run a module that calls `exit_with_parent`. It has a session of its own, so Ctrl-C does not reach it."""
    command = [sys.executable, "-m", module, str(argument)]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True)


def exit_with_parent() -> None:
    """End this process at once when its input closes, which happens however the parent dies."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="buslake-parent", daemon=True).start()
