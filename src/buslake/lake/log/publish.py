"""Moving a commit's files into place. Anyone may do it, any number of times.

A writer leaves a marker before it tries to commit and removes it when the files are in place, so
the markers name every commit that may be unfinished.
"""

from contextlib import suppress

from buslake.lake.log.commits import CommitLog
from buslake.lake.log.records import FILES
from buslake.lake.log.snapshot import DELETED, Commit, Snapshot

PENDING = "_lake/pending"


def marker_key(number: int, commit_id: str) -> str:
    return f"{PENDING}/{number:010d}_{commit_id}"


def publish(log: CommitLog, number: int, commit: Commit) -> None:
    store = log.store

    def move(pair: tuple[str, str]) -> None:
        with suppress(FileNotFoundError):  # someone else moved it
            store.move(*pair)

    store.each(move, commit.moves)
    store.each(store.delete, commit.deletes)
    if not store.is_local:
        # A move there is a copy, which can land after a later commit has removed the same file.
        head = log.head()
        added = (
            (name, key) for name, keys in commit.changes.items() if name.startswith(FILES) for key in keys
        )
        if head.number > number:
            targets = {target for _, target in commit.moves}
            store.each(store.delete, [k for n, k in added if k in targets and head.raw(n, k) == DELETED])
    store.delete(marker_key(number, commit.id))


def unpublished(log: CommitLog, head: Snapshot) -> list[tuple[str, int, Commit | None]]:
    """Each marker up to `head`, oldest first, with its commit, or None if its writer lost that number."""
    found = []
    for key in sorted(entry.key for entry in log.store.walk(PENDING)):
        digits, _, commit_id = key.rpartition("/")[2].partition("_")
        if digits.isdecimal() and int(digits) <= head.number:
            commit = log.read(int(digits))
            found.append((key, int(digits), commit if commit and commit.id == commit_id else None))
    return found


def finish(log: CommitLog, head: Snapshot) -> None:
    """Publish every commit up to `head` that its own writer has not."""
    for marker, number, commit in unpublished(log, head):
        if commit:
            publish(log, number, commit)
        else:
            log.store.delete(marker)
