"""The commit log: numbered records, each created only if absent, and checkpoints that sum them up."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from buslake.errors import ConflictError, DamagedLakeError, SettingsError, UnknownOutcomeError
from buslake.lake.log import encoding
from buslake.lake.log.checkpoints import Checkpoints
from buslake.lake.log.groups import GROUP, Record
from buslake.lake.log.keys import COMMITS, COPIES, PROGRESS, commit_key, number_in
from buslake.lake.log.snapshot import Checkpoint, Commit, Snapshot
from buslake.retries import is_disk_full, with_retries
from buslake.storage.base import Store, transfers

_ID_WITHIN_BYTES = 64
_MOST_AT_ONCE = 64
_RECENT_RECORDS = 16
_TURN_BYTES, _RECORD_WEIGHT = 64 << 20, 128 << 10
"""Groups get a checkpoint every so many bytes, with each record counted as that much larger than it is."""

R = TypeVar("R")
_Fetch = Callable[[], bytes | None]


class LoadedState(NamedTuple):
    """The state as far as the log could be followed, and the damage that stopped it there, if any."""

    snapshot: Snapshot
    damage: DamagedLakeError | None = None


def unknown_outcome(cause: object) -> UnknownOutcomeError:
    return UnknownOutcomeError(f"a commit may or may not have landed; run again. {cause}")


class _Pace:
    """How fast other writers add records. It only decides how many are asked for at once."""

    def __init__(self) -> None:
        self._records = self._seconds = 0.0
        self._looked_at = time.monotonic()

    def expected(self) -> int:
        """Somewhat more than have likely come since the last look."""
        likely = self._records / (self._seconds or 1) * (time.monotonic() - self._looked_at)
        return round(likely + 2 * math.sqrt(likely))

    def note(self, records: int) -> None:
        now = time.monotonic()
        self._records = 0.8 * self._records + records
        self._seconds = 0.8 * self._seconds + now - self._looked_at
        self._looked_at = now


class CommitLog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.checkpoints = Checkpoints(store)
        self._head = Snapshot(Checkpoint(), 0)
        self._newest_checkpoint = 0
        """The newest that was listed when the state was loaded, even if it was damaged."""
        self._recent: dict[int, Record] = {}
        self._pace = _Pace()
        self._has_turn = False
        """Whether it falls to this process to write the next checkpoint."""
        self._lock = threading.Lock()

    @property
    def known(self) -> Snapshot:
        """The latest state that this process has seen, without asking the store."""
        return self._head

    def head(self) -> Snapshot:
        """Catch up with other writers and return the latest state."""
        if (known := self._head).number:
            checkpoints = self.start(self.checkpoints.numbers)
            is_same_lake = self.start(partial(self._holds, known))
            expected = min(self._pace.expected(), _MOST_AT_ONCE)
            ends = range(known.number + 1, known.number + expected + 2)
            asked = {number: self.start(partial(self._is_copied, number)) for number in ends}
            head, damage = self._catch_up(
                known,
                expected,
                lambda number: asked[number]() if number in asked else self._is_copied(number),
            )
            self._pace.note(head.number - known.number)
            if not is_same_lake():
                self._head, self._recent = Snapshot(Checkpoint(), 0), {}
            elif not damage and (based := self._on_checkpoint(head, max(checkpoints(), default=0))):
                return self._advance(based)
        head, damage = self.load()
        if damage:
            raise damage
        return self._advance(head)

    def follow(self) -> Snapshot:
        """Like `head`, for a writer that has just called that: it asks only for the records that have come since."""
        known = self._head
        head, damage = self._catch_up(known, max(self._pace.expected(), 2), is_copied=lambda _: False)
        self._pace.note(head.number - known.number)
        return self.head() if damage else self._advance(head)

    def load(self) -> LoadedState:
        """Load the newest sound checkpoint, and apply the commits after it."""
        while True:
            noted = self.start(self.noted_progress)
            checkpoints = self.checkpoints.numbers()
            base = self.checkpoints.newest_sound(checkpoints)
            newest = max([noted(), *checkpoints, *self.numbers(COMMITS, after=base.number)])
            head, damage = self._catch_up(base, newest - base.number, self._is_copied)
            is_cut = head.number < newest or (head is base and base.number and not self._holds(base))
            if is_cut and not damage:
                url = self.store.url(commit_key(head.number + 1 if head.number < newest else head.number))
                damage = DamagedLakeError(f"the commit record {url} is missing; run buslake repair")
            if not damage or checkpoints == self.checkpoints.numbers():  # or a writer has just replaced them
                self._newest_checkpoint = max(checkpoints, default=0)
                return LoadedState(head, damage)

    def note_progress(self) -> None:
        """Note outside the log how far it has come, which shows if its end or all of it is lost.

        A job does so as it ends, which is also the time for a checkpoint that its groups have put off.
        """
        if self._ends_with_group():
            with suppress(OSError, ConflictError):
                self._checkpoint_unless_recent()
        if self._head.number != self.noted_progress():
            with suppress(OSError):  # the note may lag
                self.store.write(PROGRESS, b"%d" % self._head.number)

    def noted_progress(self) -> int:
        text = self.store.read_if_present(PROGRESS) or b""
        return int(text) if text.isdigit() and len(text) <= 9 else 0

    def go_on_from(self, snapshot: Snapshot) -> Snapshot:
        """Take a state for the latest although no checkpoint holds it yet."""
        return self._advance(snapshot)

    def read(self, number: int) -> Commit | None:
        """One record, from either of its copies."""
        record = self._read(number)
        return record.commit if record else None

    def recall(self, number: int) -> Record | None:
        """A record that the log is known to have, from memory if it is recent. None if it is lost or damaged."""
        with suppress(DamagedLakeError):
            return self._recent.get(number) or self._read(number)
        return None

    def append(self, head: Snapshot, commit: Commit, has_rivals: bool = False) -> Record | None:
        """Try to make `commit` the record after `head`. Returns that record, unless another writer came first.

        A request can succeed although its reply is lost, so the stored record decides. Only after
        UnknownOutcomeError may the commit have landed all the same.
        """
        number, commit = head.number + 1, replace(commit, parent=head.id)
        data = encoding.encode(commit)
        # A rival's record is most often there already, and to ask for it meanwhile then saves a round trip.
        rival = self.start(partial(self.store.read_if_present, commit_key(number))) if has_rivals else None

        def attempt() -> Record:
            failure: Exception = OSError(f"{self.store.url(commit_key(number))}: another write is in flight")
            try:
                if self.store.create(commit_key(number), data):
                    return Record.of(number, commit, len(data))
            except (
                OSError,
                SettingsError,
            ) as error:  # even a refusal may answer only the client's second try
                failure = error
            with suppress(OSError, SettingsError):
                if rival and (found := rival()) and (stored := self._sound(number, found)):
                    return stored
            try:
                if stored := self._read(number):
                    return stored
            except (PermissionError, SettingsError) as error:
                raise unknown_outcome(error) from error
            raise failure

        try:
            record = with_retries("the commit", attempt)
        except OSError as error:
            if not (isinstance(error, PermissionError) or is_disk_full(error)):
                raise unknown_outcome(error) from error
            raise
        if (known := self._head).id == record.commit.parent and known.number == head.number:
            self._advance(self._after(known, [record]))
        if record.commit.id != commit.id:
            return None
        weight = head.log_bytes + (head.number - head.base.number) * _RECORD_WEIGHT
        if not record.is_group or weight % _TURN_BYTES + record.size + _RECORD_WEIGHT >= _TURN_BYTES:
            self._has_turn = True
        return record

    def checkpoint_if_due(self) -> None:
        """Called after each commit.

        Among groups, many writers would find a checkpoint due at the same moment, and all the others would have to
        load each one. So it is then put off, and left to the one whose record passes a certain length of the log.
        """
        with self._lock:
            has_turn, self._has_turn = self._has_turn, False
        if has_turn:
            self._checkpoint_unless_recent()

    def write_checkpoint(self, head: Snapshot, keep_older: bool = True) -> None:
        self._advance(self.checkpoints.write(head, keep_older))

    def numbers(self, folder: str, after: int = 0) -> list[int]:
        """The commits whose records lie in COMMITS or in COPIES."""
        entries = self.store.walk(folder, after=commit_key(after, folder))
        return sorted(filter(None, (number_in(entry.key) for entry in entries)))

    def start(self, request: Callable[[], R]) -> Callable[[], R]:
        """Begin a request to a network in the background. On disk it is made only if its result is wanted."""
        return request if self.store.is_local else transfers().submit(request).result

    def _on_checkpoint(self, head: Snapshot, newest: int) -> Snapshot | None:
        """The same state, resting on the newest checkpoint. None if that takes more than the records at hand."""
        if newest <= max(head.base.number, self._newest_checkpoint):
            return head
        records = [self._recent.get(number) for number in range(newest, head.number + 1)]
        if not (records and all(records)):
            return None
        last_covered, *later = filter(None, records)
        base = self.checkpoints.newest_sound([newest])
        return self._after(base, later) if base.id == last_covered.commit.id else None

    def _checkpoint_unless_recent(self) -> None:
        if self.checkpoints.is_due(self._head) and self.checkpoints.is_due(head := self.head()):
            self.write_checkpoint(head)

    def _ends_with_group(self) -> bool:
        return bool(self._head.number) and self._head.version(GROUP) == self._head.id

    def _advance(self, head: Snapshot) -> Snapshot:
        """Remember a state, unless another thread has got further while the store was asked."""
        with self._lock:
            if (head.number, head.base.number) > (self._head.number, self._head.base.number):
                self._head = head
            return self._head

    def _holds(self, known: Snapshot) -> bool:
        """Whether the stored log still has the last commit that we know. The lake may have been made anew."""
        for folder in (COMMITS, COPIES):
            with suppress(FileNotFoundError):
                if known.id.encode() in self.store.read_range(
                    commit_key(known.number, folder), 0, _ID_WITHIN_BYTES
                ):
                    return True
        return False

    def _is_copied(self, number: int) -> bool:
        return self.store.exists(commit_key(number, COPIES))

    def _catch_up(self, head: Snapshot, expected: int, is_copied: Callable[[int], bool]) -> LoadedState:
        """Apply the records after `head`. The log ends at a number that has neither a record nor a copy."""
        records: list[Record] = []
        damage = None
        started: dict[int, _Fetch] = {}
        while True:
            number = head.number + len(records) + 1
            if number not in started:
                at_once = max(expected - len(records) + 1, 4 * (len(records) - expected))
                for ahead in range(number, number + min(at_once, _MOST_AT_ONCE)):
                    started[ahead] = self.start(partial(self.store.read_if_present, commit_key(ahead)))
            data = started.pop(number)()
            try:
                record = self._sound(number, data) if data is not None or is_copied(number) else None
                parent = records[-1].commit.id if records else head.id
                if record and record.commit.format > 1 and record.commit.parent != parent:
                    url = self.store.url(commit_key(number))
                    raise DamagedLakeError(f"{url} does not follow the record before it; run buslake repair")
            except DamagedLakeError as error:
                damage = error
            if damage or record is None:
                return LoadedState(self._after(head, records) if records else head, damage)
            records.append(record)

    def _after(self, head: Snapshot, records: list[Record]) -> Snapshot:
        """Apply some records. Those since the checkpoint, and the last few, are kept for `recall`."""
        oldest = min(head.base.number, head.number + len(records) - _RECENT_RECORDS)
        with self._lock:
            recent = (*self._recent.values(), *records)
            self._recent = {record.number: record for record in recent if record.number > oldest}
        return head.after([record.commit for record in records], sum(record.size for record in records))

    def _read(self, number: int) -> Record | None:
        return self._sound(number, self.store.read_if_present(commit_key(number)))

    def _sound(self, number: int, data: bytes | None) -> Record | None:
        """A record from its bytes or else from its copy, or None if neither exists. Raises if all are damaged."""
        damage = None
        for folder in (COMMITS, COPIES):
            key = commit_key(number, folder)
            if (found := data if folder == COMMITS else self.store.read_if_present(key)) is not None:
                try:
                    return Record.of(number, encoding.decode(self.store.url(key), found, Commit), len(found))
                except DamagedLakeError as error:
                    damage = damage or error
        if damage:
            raise damage
        return None
