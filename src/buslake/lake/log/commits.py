"""The commit log: numbered records, each created only if absent, and checkpoints that sum them up."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from buslake.errors import DamagedLakeError, UnknownOutcomeError
from buslake.lake.log import encoding
from buslake.lake.log.checkpoints import Checkpoints
from buslake.lake.log.keys import COMMITS, COPIES, PROGRESS, commit_key, number_in
from buslake.lake.log.snapshot import Checkpoint, Commit, Snapshot
from buslake.retries import is_disk_full, with_retries
from buslake.storage.base import Store, transfers

_ID_WITHIN_BYTES = 64

R = TypeVar("R")
_Fetch = Callable[[], bytes | None]


class LoadedState(NamedTuple):
    """The state as far as the log could be followed, and the damage that stopped it there, if any."""

    snapshot: Snapshot
    damage: DamagedLakeError | None = None


class CommitLog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.checkpoints = Checkpoints(store)
        self._head = Snapshot(Checkpoint(), 0)
        self._newest_checkpoint = 0
        """The newest that was listed when the state was loaded, even if it was damaged."""
        self._lock = threading.Lock()

    @property
    def known(self) -> Snapshot:
        """The latest state that this process has seen, without asking the store."""
        return self._head

    def head(self) -> Snapshot:
        """Catch up with other writers and return the latest state."""
        if (known := self._head).number:
            checkpoints = self._start(self.checkpoints.numbers)
            is_same_lake = self._start(partial(self._holds, known))
            head, damage = self._catch_up(known)
            if not is_same_lake():
                self._head = Snapshot(Checkpoint(), 0)
            elif not damage and max(checkpoints(), default=0) <= max(
                head.base.number, self._newest_checkpoint
            ):
                return self._advance(head)
        head, damage = self.load()
        if damage:
            raise damage
        return self._advance(head)

    def load(self) -> LoadedState:
        """Load the newest sound checkpoint, and apply the commits after it."""
        while True:
            noted = self._start(self.noted_progress)
            checkpoints = self.checkpoints.numbers()
            base = self.checkpoints.newest_sound(checkpoints)
            newest = max([noted(), *checkpoints, *self.numbers(COMMITS, after=base.number)])
            head, damage = self._catch_up(base)
            is_cut = head.number < newest or (head is base and base.number and not self._holds(base))
            if is_cut and not damage:
                url = self.store.url(commit_key(head.number + 1 if head.number < newest else head.number))
                damage = DamagedLakeError(f"the commit record {url} is missing; run buslake repair")
            if not damage or checkpoints == self.checkpoints.numbers():  # or a writer has just replaced them
                self._newest_checkpoint = max(checkpoints, default=0)
                return LoadedState(head, damage)

    def note_progress(self) -> None:
        """Note outside the log how far it has come, which shows if its end or all of it is lost."""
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
        fetches = [partial(self.store.read_if_present, commit_key(number, at)) for at in (COMMITS, COPIES)]
        return self._first_sound_commit(number, *fetches)[0]

    def append(self, number: int, commit: Commit) -> bool:
        """Try to make `commit` the record with this number, and say whether it is.

        A request can succeed although its reply is lost, so the stored record decides. Only after
        UnknownOutcomeError may the commit have landed all the same.
        """
        data = encoding.encode(commit)

        def attempt() -> bool:
            failure = OSError(f"{self.store.url(commit_key(number))}: another write is in flight")
            try:
                if self.store.create(commit_key(number), data):
                    return True
            except OSError as error:
                failure = error
            if stored := self.read(number):
                return stored.id == commit.id
            raise failure

        try:
            landed = with_retries("the commit", attempt)
        except OSError as error:
            if not (isinstance(error, PermissionError) or is_disk_full(error)):
                raise UnknownOutcomeError(
                    f"a commit may or may not have landed; run again. {error}"
                ) from error
            raise
        if landed and (known := self._head).id == commit.parent:
            self._advance(known.after([commit], len(data)))
        return landed

    def checkpoint_if_due(self) -> None:
        if self.checkpoints.is_due(self._head):
            self.write_checkpoint(self.head())

    def write_checkpoint(self, head: Snapshot, keep_older: bool = True) -> None:
        self._advance(self.checkpoints.write(head, keep_older))

    def numbers(self, folder: str, after: int = 0) -> list[int]:
        """The commits whose records lie in COMMITS or in COPIES."""
        entries = self.store.walk(folder, after=commit_key(after, folder))
        return sorted(filter(None, (number_in(entry.key) for entry in entries)))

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

    def _catch_up(self, head: Snapshot) -> LoadedState:
        commits: list[Commit] = []
        total_bytes = 0
        damage = None
        started: dict[int, _Fetch] = {}
        while True:
            number = head.number + len(commits) + 1
            for ahead in range(number, number + min(2 + 4 * len(commits), 64)):
                if ahead not in started:
                    started[ahead] = self._start(partial(self.store.read_if_present, commit_key(ahead)))
            copy: _Fetch = partial(self.store.read_if_present, commit_key(number, COPIES))
            try:
                # Most often nothing is new, and asking for both copies at once then saves a round trip.
                commit, size = self._first_sound_commit(
                    number, started.pop(number), copy if commits else self._start(copy)
                )
                if commit and commit.format > 1 and commit.parent != (commits[-1] if commits else head).id:
                    url = self.store.url(commit_key(number))
                    raise DamagedLakeError(f"{url} does not follow the record before it; run buslake repair")
            except DamagedLakeError as error:
                damage = error
            if damage or commit is None:
                return LoadedState(head.after(commits, total_bytes) if commits else head, damage)
            commits.append(commit)
            total_bytes += size

    def _first_sound_commit(self, number: int, record: _Fetch, copy: _Fetch) -> tuple[Commit | None, int]:
        """A commit and its size, or None if neither copy exists. Raises if those that exist are damaged."""
        damage = None
        for folder, fetch in ((COMMITS, record), (COPIES, copy)):
            if (data := fetch()) is not None:
                try:
                    return encoding.decode(self.store.url(commit_key(number, folder)), data, Commit), len(
                        data
                    )
                except DamagedLakeError as error:
                    damage = damage or error
        if damage:
            raise damage
        return None, 0

    def _start(self, request: Callable[[], R]) -> Callable[[], R]:
        """Begin a request to a network in the background. On disk it is made only if its result is wanted."""
        return request if self.store.is_local else transfers().submit(request).result
