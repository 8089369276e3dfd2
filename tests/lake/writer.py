"""A job in a process of its own, which can be killed at a chosen change to the store.

The processes are forked from a server that has imported this module, so each starts at once.
"""

import itertools
import os
import signal
from importlib import import_module

from buslake.can.databases.dbc import read_dbc
from buslake.can.decode.routing import Router
from buslake.can.decode.signals import SignalDecoder
from buslake.can.decode.sorting import sort_frames
from buslake.can.logs.formats import read_log
from buslake.can.settings import BacklogSettings
from buslake.jobs import backlog
from buslake.jobs.runner import Runner
from buslake.jobs.upkeep import compact, forget, repair
from buslake.jobs.upkeep.settings import CompactSettings, ForgetSettings, RepairSettings
from buslake.storage.cloud import CloudStore
from buslake.storage.local import LocalStore
from tests.can.builders import SPEED_DBC, speeds

# What a job imports only when it needs it would take most of each process's time.
for _name in ("can.backlog.batch", "can.derived.events", "storage.aws", "storage.duckdb_filesystem"):
    import_module(f"buslake.{_name}")
import_module("pandas")

# Loading the kernels is slow too.
_database = read_dbc("a.dbc", SPEED_DBC.encode())
_log = sort_frames(read_log(speeds([1]), "UTC").frames, Router([_database], False))
for _rows in _log.destinations.values():
    SignalDecoder(_database.messages[0].signals, False).decode(_rows, _rows[:, 0] * 0 + 1, _log.heap)


def work(job, folder, lake, environment, die_at=None):
    os.environ.update(environment)
    steps = itertools.count()

    def deadly(change):
        def wrapper(*arguments):
            if next(steps) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments)

        return wrapper

    for kind, name in itertools.product(
        (LocalStore, CloudStore), ("write", "create", "upload", "sync", "move", "delete")
    ):
        setattr(kind, name, deadly(getattr(kind, name)))
    if job == "compact":
        summary = compact.run(CompactSettings(lake=lake, workers=1), Runner())
    elif job == "repair":
        summary = repair.run(RepairSettings(lake=lake), Runner())
    elif job == "forget":
        summary = forget.run(ForgetSettings(lake=lake, input=folder, yes=True), Runner())
    else:
        summary = backlog.run(BacklogSettings(input=folder, lake=lake, workers=1), Runner())
    assert not summary.failed, summary.lines()
