"""Going back to the last state that a damaged log can still give.

No number is ever used twice. A *stub*, which is a record with no content, is put at the log's end, and
every writer and reader stops there. A checkpoint beyond it then lets them go on from the earlier state.
"""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from buslake.errors import DamagedLakeError
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.groups import Record
from buslake.lake.log.keys import COMMITS, COPIES, commit_key
from buslake.lake.log.markers import list_markers
from buslake.lake.log.records import SOURCES, InputRecord
from buslake.lake.log.snapshot import DELETED, EVERY_COMMIT, FORMAT, Section, Snapshot
from buslake.storage.base import new_stamp


def stub(commit_id: str) -> bytes:
    return msgspec.json.encode({"format": FORMAT, "id": commit_id})


def restart(log: CommitLog) -> Snapshot:
    """Close the log with a stub, and have `log` alone go on from there. The caller writes the checkpoint."""
    store = log.store
    stub_id = new_stamp()
    while True:
        number = (
            max(
                [
                    log.noted_progress(),
                    *log.checkpoints.numbers(),
                    *log.numbers(COMMITS),
                    *log.numbers(COPIES),
                ]
            )
            + 1
        )
        if store.create(commit_key(number), stub(stub_id)):
            break
    sound = log.load().snapshot
    abandoned = [m.key for m in list_markers(log) if not isinstance(m.standing(log, sound.number), Record)]
    store.each(store.delete, abandoned)
    checkpoint = sound.fold()
    checkpoint.number = number
    checkpoint.versions[EVERY_COMMIT] = stub_id
    return log.go_on_from(Snapshot(checkpoint, number))


def abandoned_inputs(
    log: CommitLog, sound: Snapshot
) -> Iterator[tuple[Section[InputRecord], str, InputRecord]]:
    """The last record of each input file that the readable commits after the sound state have changed."""
    latest: dict[tuple[str, str], msgspec.Raw] = {}
    for number in log.numbers(COMMITS, after=sound.number):
        with suppress(DamagedLakeError):
            if commit := log.read(number):
                sections = (name for name in commit.changes if name.startswith(SOURCES))
                latest |= {(name, key): raw for name in sections for key, raw in commit.changes[name].items()}
    for (name, path), raw in latest.items():
        is_file = path.startswith("/") or "://" in path
        if is_file and raw not in (DELETED, sound.raw(name, path)):
            yield Section(name, InputRecord), path, msgspec.json.decode(raw, type=InputRecord)
