"""Moving a commit's files into place. Anyone may do it, any number of times.

A writer leaves a marker before it tries to commit and removes it when the files are in place, so
the markers name every commit that may be unfinished.
"""

from contextlib import suppress
from typing import NamedTuple

from buslake.errors import DamagedLakeError
from buslake.lake.log import encoding
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.keys import ASIDE, COPIES, PENDING, commit_key, marker_key, number_in
from buslake.lake.log.records import FILES
from buslake.lake.log.snapshot import DELETED, Commit, Snapshot
from buslake.storage.base import Store


class Marker(NamedTuple):
    key: str
    number: int
    commit: Commit | None
    """None if its writer lost that number to another."""


def publish(log: CommitLog, number: int, commit: Commit) -> list[str]:
    """Carry out a commit's moves and deletions. Returns the files that it adds and that are nowhere to be found."""
    store = log.store
    with suppress(OSError):  # on a full disk the moves may still work
        store.create(commit_key(number, COPIES), encoding.encode(commit))
    arrived = store.each(lambda pair: _move(store, *pair), commit.moves)
    sections = {
        key: name for name, records in commit.changes.items() if name.startswith(FILES) for key in records
    }
    added = [target for _, target in commit.moves if target in sections]
    absent = {target for (_, target), is_there in zip(commit.moves, arrived, strict=True) if not is_there}
    lost = []
    # On a network a move is a copy, which can land after a later commit has removed the same file.
    if added and (absent or not store.is_local):
        head = log.head()
        removed = {key for key in added if head.raw(sections[key], key) == DELETED}
        store.each(store.delete, removed)
        lost = [key for key in added if key in absent and key not in removed]
    if lost:  # the files that they were to replace may hold the only copy of their rows
        store.each(lambda key: _move(store, key, f"{ASIDE}/{commit.id}/{key}"), commit.deletes)
    else:
        store.each(store.delete, commit.deletes)
    store.delete(marker_key(number, commit.id))
    return lost


def _move(store: Store, key: str, target: str) -> bool:
    """Move a file unless someone else has, and say whether it is at the target."""
    try:
        store.move(key, target)
    except FileNotFoundError:
        return store.exists(target)
    return True


def markers(log: CommitLog, head: Snapshot) -> list[Marker]:
    """Each marker up to `head`, oldest first."""
    found = []
    for key in sorted(entry.key for entry in log.store.walk(PENDING)):
        if 0 < (number := number_in(key)) <= head.number:
            commit = None
            with suppress(DamagedLakeError):  # a checkpoint covers it, and a repair finds its files
                commit = log.read(number)
            is_its_own = commit is not None and key == marker_key(number, commit.id)
            found.append(Marker(key, number, commit if is_its_own else None))
    return found


def finish(log: CommitLog, head: Snapshot) -> None:
    """Publish every commit up to `head` that its own writer has not."""
    for key, number, commit in markers(log, head):
        if commit:
            publish(log, number, commit)
        else:
            log.store.delete(key)
