"""Going back to the last state that a damaged log can still give.

No number is ever used twice. A *stub*, which is a record with no content, is put at the log's end, and
every writer and reader stops there. A checkpoint beyond it then lets them go on from the earlier state.
"""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from buslake.errors import DamagedLakeError
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.keys import COMMITS, COPIES, PENDING, commit_key, number_in
from buslake.lake.log.records import SOURCES
from buslake.lake.log.snapshot import DELETED, EVERY_COMMIT, FORMAT, Snapshot
from buslake.storage.base import new_stamp


def stub(commit_id: str) -> bytes:
    return msgspec.json.encode({"format": FORMAT, "id": commit_id})


def restart(log: CommitLog) -> Snapshot:
    """Close the log with a stub, and have `log` alone go on from there. The caller writes the checkpoint."""
    store, stub_id = log.store, new_stamp()
    while True:
        number = max([0, *log.checkpoints(), *log.numbers(COMMITS), *log.numbers(COPIES)]) + 1
        if store.create(commit_key(number), stub(stub_id)):
            break
    sound = log.load().snapshot
    abandoned = [entry.key for entry in store.walk(PENDING) if number_in(entry.key) > sound.number]
    store.each(store.delete, abandoned)
    checkpoint = sound.fold()
    checkpoint.number = number
    checkpoint.versions[EVERY_COMMIT] = stub_id
    return log.go_on_from(Snapshot(checkpoint, number))


def abandoned_inputs(log: CommitLog, state: Snapshot) -> Iterator[str]:
    """The input files that the readable commits after a state had read, and that the state does not hold."""
    for number in log.numbers(COMMITS, after=log.load().snapshot.number):
        with suppress(DamagedLakeError):
            commit = log.read(number)
            for name, records in (commit.changes if commit else {}).items():
                if name.startswith(SOURCES):
                    changed = (
                        key for key, raw in records.items() if raw not in (DELETED, state.raw(name, key))
                    )
                    yield from (key for key in changed if key.startswith("/") or "://" in key)
