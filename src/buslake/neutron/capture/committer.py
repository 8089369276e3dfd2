"""Turns the messages that a reader gives into commits, with decoding and writing on other threads."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

import msgspec
from confluent_kafka import Message

from buslake.errors import BuslakeError, ConflictError
from buslake.lake.lake import Lake
from buslake.lake.log.snapshot import Snapshot
from buslake.neutron.capture.event_writer import compile_kernels
from buslake.neutron.capture.run_store import RunBook
from buslake.neutron.capture.update import Update
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.topics import Stream
from buslake.neutron.records import CHECKPOINTS, WORKSPACES, Checkpoint, Stop, TopicState, Workspace
from buslake.neutron.schemas.run_control import RunStart

WORKERS = 2


class TakenOverError(BuslakeError):
    """A newer capture of the same stream has claimed it."""


class Committer:
    def __init__(self, lake: Lake, stream: Stream, checkpoint: Checkpoint, book: RunBook) -> None:
        self._lake, self._stream, self._book = lake, stream, book
        self.checkpoint = checkpoint
        self.update: Update | None = None
        self._workspaces: Mapping[str, Workspace] = {}
        self._open = ExitStack()
        self._pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="buslake-capture")
        self._pending: deque[Future[list[RunStart | Stop]]] = deque()
        if stream.listener == "event":
            self._pool.submit(compile_kernels)

    def close(self) -> None:
        self.discard()
        self._pool.shutdown()

    def reload(self) -> None:
        """Take up the stored checkpoint, which is ahead of ours if a commit landed but its reply was lost."""
        self.checkpoint = self._own(self._lake.log.head())

    def take(self, messages: Sequence[Message]) -> None:
        """Hand messages to the workers, and wait if they are behind."""
        if messages:
            self._pending.append(self._pool.submit(self._begin().take, messages))
        self._collect(leave=WORKERS)

    def drain(self) -> None:
        self._collect(leave=0)

    def commit(
        self, topics: list[TopicState], gaps: list[Gap], workspaces: Mapping[str, Workspace], ends_chunk: bool
    ) -> Update | None:
        """Commit all that was taken, with the positions that it leads to. Returns None if nothing is new."""
        self.drain()
        old = self.checkpoint
        self.checkpoint = new = msgspec.structs.replace(old, topics=topics, chunk=old.chunk + ends_chunk)
        if not self.update and not gaps and topics == old.topics and workspaces == self._workspaces:
            return None
        update = self._begin()
        update.close(old.chunk, gaps)
        self.checkpoint = msgspec.structs.replace(new, update_id=update.update_id)
        update.transaction.put(CHECKPOINTS, self._stream.key, self.checkpoint)
        for name, workspace in workspaces.items():
            update.transaction.declare(WORKSPACES, name, workspace)
        try:
            update.transaction.commit()
        except ConflictError:
            self.reload()
            raise
        self._workspaces = workspaces
        self.discard()
        return update

    def discard(self) -> None:
        """Forget whatever is not committed."""
        wait(self._pending)
        self._pending.clear()
        self.update = None
        self._open.close()

    def _begin(self) -> Update:
        if self.update is None:
            transaction = self._open.enter_context(self._lake.transaction("capture"))
            stored = self._own(transaction.snapshot)
            update = Update(transaction, self._stream, stored.instrument, stored.update_id + 1)
            self.update = self._open.enter_context(update)
        return self.update

    def _collect(self, leave: int) -> None:
        while self._pending and (len(self._pending) > leave or self._pending[0].done()):
            if commands := self._pending.popleft().result():
                self._book.record(commands)

    def _own(self, snapshot: Snapshot) -> Checkpoint:
        stored = snapshot.get(CHECKPOINTS, self._stream.key)
        if stored is None or stored.writer != self.checkpoint.writer:
            raise TakenOverError("another capture of this stream took over, and goes on from our last commit")
        return stored
