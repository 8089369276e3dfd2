"""Moving a commit's files into place. Anyone may do it, any number of times."""

from collections.abc import Set
from contextlib import suppress

from buslake.lake.log import encoding
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.groups import Record
from buslake.lake.log.keys import ASIDE, COPIES, commit_key
from buslake.lake.log.markers import Marker, list_markers
from buslake.lake.log.records import FILES
from buslake.lake.log.snapshot import DELETED, Commit, Snapshot
from buslake.storage.base import Store


def publish(log: CommitLog, marker: Marker, record: Record) -> list[str]:
    """Carry out one transaction's moves and deletions. Returns the files that it adds but that cannot be found."""
    store, commit = log.store, record.share_of(marker.id)

    def copy_record() -> None:
        with suppress(OSError):  # on a full disk the moves may still work
            store.create(commit_key(record.number, COPIES), encoding.encode(record.commit))

    is_copier = record.commit.id == marker.id  # a group's record is copied for the member who wrote it
    copied = log.start(copy_record) if is_copier else None
    try:
        arrived = store.each(lambda pair: _move(store, *pair), commit.moves)
    finally:
        if copied:
            copied()
    absent = {target for (_, target), is_there in zip(commit.moves, arrived, strict=True) if not is_there}
    lost = []
    # On a network a move is a copy, which can land after a later commit has removed the same file. That commit's
    # writer will have finished this one first, so the marker is then gone.
    if absent or (commit.moves and not store.is_local and not store.exists(marker.key)):
        head, added = log.head(), _added(commit)
        removed = {key for key, section in added.items() if head.raw(section, key) == DELETED}
        store.each(store.delete, removed)
        lost = [key for key in added if key in absent and key not in removed]
    if lost:  # the files that they were to replace may hold the only copy of their rows
        store.each(lambda key: _move(store, key, f"{ASIDE}/{commit.id}/{key}"), commit.deletes)
    else:
        store.each(store.delete, commit.deletes)
    store.delete(marker.key)
    return lost


def _added(commit: Commit) -> dict[str, str]:
    """The files that a commit moves into tables, each with its section."""
    sections = {
        key: name for name, records in commit.changes.items() if name.startswith(FILES) for key in records
    }
    return {target: sections[target] for _, target in commit.moves if target in sections}


def _move(store: Store, key: str, target: str) -> bool:
    """Move a file unless someone else has, and say whether it is at the target."""
    try:
        store.move(key, target)
    except FileNotFoundError:
        return store.exists(target)
    return True


def unpublished(log: CommitLog, head: Snapshot) -> tuple[list[tuple[Marker, Record]], list[Marker]]:
    """The markers whose commits have landed by `head`, in the order of the log, and those whose commits never will.

    One behind a damaged record counts as the latter: a checkpoint covers it, and a repair finds its files.
    """
    standings = [(marker, marker.standing(log, head.number)) for marker in list_markers(log)]
    landed = [(marker, record) for marker, record in standings if isinstance(record, Record)]
    void = [marker for marker, standing in standings if standing in ("void", "unknown")]
    return sorted(landed, key=lambda pair: pair[1].number), void


def finish(log: CommitLog, head: Snapshot, keys: Set[str] | None = None) -> None:
    """Publish every commit up to `head` that its own writer has not, or only those that bring some of these files."""
    landed, void = unpublished(log, head)
    for marker, record in landed:
        if keys is None or any(target in keys for _, target in record.share_of(marker.id).moves):
            publish(log, marker, record)
    for marker in void:
        log.store.delete(marker.key)
