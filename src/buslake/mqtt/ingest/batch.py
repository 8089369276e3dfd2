"""Loading a batch of trial files into the lake, exactly once."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import BinaryIO

import xxhash

from buslake.errors import BadInputError
from buslake.lake.lake import Lake
from buslake.lake.log.records import REJECTS, Source
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.rejects import Reject
from buslake.lake.transaction import Transaction
from buslake.mqtt import metadata_file as format
from buslake.mqtt.ingest import message_rows as messages
from buslake.mqtt.ingest import trial_rows as trials
from buslake.mqtt.ingest.counts import Tally
from buslake.mqtt.ingest.planning import TrialFile
from buslake.mqtt.ingest.writer import MAX_TYPED_TOPICS, RowWriter, encoding_of
from buslake.mqtt.records import CONTENTS, INPUTS, MESSAGES, PASSED_OVER, TRIALS, Content
from buslake.storage import open_parent

_NAMED_LINES = 10
_MESSAGE_KEYS = {"header", "msg", "message", "topic"}


def load(lake: Lake, files: list[TrialFile]) -> Tally:
    with lake.transaction("ingest") as transaction:
        with transaction.create(MESSAGES, "part", messages.SCHEMA, encoding_of(messages.SCHEMA)) as sink:
            batch = _Batch(transaction, RowWriter(transaction, sink))
            for file in files:
                batch.take(file)
            batch.finish()
        transaction.commit()
    return batch.tally


@dataclass
class _Batch:
    transaction: Transaction
    writer: RowWriter
    tally: Tally = field(default_factory=Tally)
    loaded: dict[str, trials.Trial] = field(default_factory=dict)

    def take(self, file: TrialFile) -> None:
        earlier = self.transaction.get(INPUTS, file.path)
        orphaned = earlier and earlier.status == "duplicate" and not self._content(earlier.owner)
        if earlier and earlier.matches(file.entry) and not orphaned:  # another run was here first
            self.tally.unchanged += 1
            return
        store, key = open_parent(file.url)
        with ExitStack() as stack:
            try:
                stored = stack.enter_context(store.open(key))
                digest = _examine(stored, file)
            except FileNotFoundError:
                self.tally.notices.append(f"{file.path}: it has gone since it was listed")
            except PermissionError:  # the remedy changes no stamp, so record none
                self._refuse(file._replace(entry=file.entry._replace(stamp="")), earlier, "permission denied")
            except BadInputError as error:
                self._refuse(file, earlier, str(error))
            else:
                if digest is None:
                    self.transaction.put(PASSED_OVER, file.path, file.entry.stamp)
                    self.tally.notices.append(f"{file.path}: passed over, as it holds no bus messages")
                else:
                    self.transaction.put(INPUTS, file.path, self._accept(file, earlier, digest, stored))

    def finish(self) -> None:
        self.writer.finish()
        rows = trials.as_table([trial.row() for trial in self.loaded.values()])
        self.transaction.write(TRIALS, "part", rows, [(owner, 1) for owner in self.loaded], Encoding())
        for owner, trial in self.loaded.items():
            self.transaction.put(
                CONTENTS, owner, Content(trial.path, tuple(sorted(self.writer.tables[owner])))
            )
        if self.writer.untyped_messages:
            self.tally.notices.append(
                f"over {MAX_TYPED_TOPICS} topics: {self.writer.untyped_messages:,} messages on the quietest "
                "are in mqtt.messages but in no typed table"
            )

    def _content(self, digest: str) -> Content | None:
        return self.transaction.get(CONTENTS, digest)

    def _refuse(self, file: TrialFile, earlier: Source | None, reason: str) -> None:
        """Set a whole file aside. The rows of its earlier content stay until they have successors."""
        self._forget_refusal(file, earlier)
        self.writer.reject(_refusal_owner(file), [Reject(file.path, reason)])
        owner = earlier.owner if earlier else ""
        source = Source(file.entry.size, file.entry.stamp, "rejected", owner, note=reason)
        self.transaction.put(INPUTS, file.path, source)
        self.tally.rejected_files += 1
        self.tally.problems.append(f"{file.path}: {reason}")

    def _forget_refusal(self, file: TrialFile, earlier: Source | None) -> None:
        if earlier and earlier.status == "rejected":
            self.transaction.drop([_refusal_owner(file)], [REJECTS])

    def _accept(self, file: TrialFile, earlier: Source | None, digest: str, stored: BinaryIO) -> Source:
        size, stamp = file.entry.size, file.entry.stamp
        self._forget_refusal(file, earlier)
        if earlier and (held := self._content(earlier.owner)) and held.path == file.path:
            if earlier.owner == digest and earlier.status != "rejected":
                self.tally.unchanged += 1
                return Source(size, stamp, earlier.status, digest, counts=earlier.counts)
            self.transaction.drop([earlier.owner], held.tables)
            self.transaction.delete(CONTENTS, earlier.owner)
            self.tally.replaced += 1
        if original := self._content(digest):
            self.tally.duplicates += 1
            return Source(size, stamp, "duplicate", digest, counts={"copy_of": original.path})
        self.transaction.put(CONTENTS, digest, Content(file.path))
        trial = self.loaded[digest] = self._read(stored, file.path, digest)
        self.tally.loaded += 1
        self.tally.messages += trial.messages
        self.tally.recovered += trial.recovered
        self.tally.rejected_lines += trial.rejected
        counts: dict[str, int | str] = {"messages": trial.messages, "rejected_lines": trial.rejected}
        return Source(size, stamp, "partial" if trial.rejected else "loaded", digest, counts=counts)

    def _read(self, stored: BinaryIO, path: str, owner: str) -> trials.Trial:
        trial, bad_time = trials.Trial(path), ""
        with format.unpacked(stored) as stream:
            for block in messages.read_blocks(stream, path):
                bad_time = bad_time or block.bad_time
                named = block.rejects[: max(_NAMED_LINES - trial.rejected, 0)]
                self.tally.problems += [f"{path}: line {reject.line}: {reject.reason}" for reject in named]
                trial.rejected += len(block.rejects)
                trial.add(block.rows)
                self.writer.add(owner, block.rows)
                self.writer.reject(owner, block.rejects)
        if bad_time:
            self.tally.notices.append(f"{path}: {bad_time} is no ISO 8601 time; such times are NULL")
        return trial


def _examine(stored: BinaryIO, file: TrialFile) -> str | None:
    """The digest of a trial's content, or None for a JSON file of another kind.

    All that can condemn a whole file shows here, before any of its rows is written.
    """
    with format.unpacked(stored) as stream:
        try:
            first = format.first_document(stream)
        except BadInputError:
            if file.certain:
                raise
            return None
    if not file.certain and not _MESSAGE_KEYS & (first or {}).keys():
        return None
    if first is None:
        raise BadInputError("the file is empty")
    digest = xxhash.xxh3_128()
    with format.unpacked(stored) as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _refusal_owner(file: TrialFile) -> str:
    return "path-" + xxhash.xxh3_64_hexdigest(file.path.encode())
