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
from buslake.mqtt import metadata_file
from buslake.mqtt.ingest import message_rows, trial_rows
from buslake.mqtt.ingest.counts import IngestCounts
from buslake.mqtt.ingest.planning import TrialFile
from buslake.mqtt.ingest.writer import MAX_TYPED_TOPICS, MessageWriter, encoding_of
from buslake.mqtt.records import CONTENTS, INPUTS, MESSAGES, PASSED_OVER, TRIALS, TrialContent
from buslake.storage import open_parent

_REPORTED_LINES = 10
_MESSAGE_KEYS = {"header", "msg", "message", "topic"}


def load(lake: Lake, files: list[TrialFile]) -> IngestCounts:
    """Load some files in one transaction, and return what became of them."""
    with lake.transaction("ingest") as transaction:
        with transaction.create(
            MESSAGES, "part", message_rows.SCHEMA, encoding_of(message_rows.SCHEMA)
        ) as sink:
            loader = _BatchLoader(transaction, MessageWriter(transaction, sink))
            for file in files:
                loader.add_file(file)
            loader.finish()
        transaction.commit()
    return loader.counts


@dataclass
class _BatchLoader:
    """Decides what becomes of each file of a batch, and puts its rows and records into the transaction."""

    transaction: Transaction
    writer: MessageWriter
    counts: IngestCounts = field(default_factory=IngestCounts)
    loaded: dict[str, trial_rows.TrialRowBuilder] = field(default_factory=dict)

    def add_file(self, file: TrialFile) -> None:
        """Load a file, set it aside, or note why it adds nothing."""
        earlier = self.transaction.get(INPUTS, file.path)
        orphaned = earlier and earlier.status == "duplicate" and not self._content(earlier.owner)
        if earlier and earlier.matches(file.entry) and not orphaned:  # another run was here first
            self.counts.unchanged += 1
            return
        store, key = open_parent(file.url)
        with ExitStack() as stack:
            try:
                stored = stack.enter_context(store.open(key))
                digest = _check_and_digest(stored, file)
            except FileNotFoundError:
                self.counts.notices.append(f"{file.path}: it has gone since it was listed")
            except PermissionError:
                # Mending the permissions does not change the stamp. With none recorded, the next run retries.
                unstamped = file._replace(entry=file.entry._replace(stamp=""))
                self._reject_file(unstamped, earlier, "permission denied")
            except BadInputError as error:
                self._reject_file(file, earlier, str(error))
            else:
                if digest is None:
                    self.transaction.put(PASSED_OVER, file.path, file.entry.stamp)
                    self.counts.notices.append(f"{file.path}: passed over, as it holds no bus messages")
                else:
                    self.transaction.put(INPUTS, file.path, self._load_content(file, earlier, digest, stored))

    def finish(self) -> None:
        """Write the buffered rows and those of `mqtt.trials`, and record where each content has rows."""
        self.writer.finish()
        rows = trial_rows.as_table([trial.row() for trial in self.loaded.values()])
        self.transaction.write(TRIALS, "part", rows, [(owner, 1) for owner in self.loaded], Encoding())
        for owner, trial in self.loaded.items():
            self.transaction.put(
                CONTENTS, owner, TrialContent(trial.path, tuple(sorted(self.writer.tables[owner])))
            )
        if self.writer.untyped_messages:
            self.counts.notices.append(
                f"over {MAX_TYPED_TOPICS} topics: {self.writer.untyped_messages:,} messages on the quietest "
                "are in mqtt.messages but in no typed table"
            )

    def _content(self, digest: str) -> TrialContent | None:
        return self.transaction.get(CONTENTS, digest)

    def _reject_file(self, file: TrialFile, earlier: Source | None, reason: str) -> None:
        """Set a whole file aside. Rows loaded from it earlier stay until a readable version replaces them."""
        self._drop_file_reject(file, earlier)
        self.writer.reject(_file_reject_owner(file), [Reject(file.path, reason)])
        owner = earlier.owner if earlier else ""
        source = Source(file.entry.size, file.entry.stamp, "rejected", owner, note=reason)
        self.transaction.put(INPUTS, file.path, source)
        self.counts.rejected_files += 1
        self.counts.problems.append(f"{file.path}: {reason}")

    def _drop_file_reject(self, file: TrialFile, earlier: Source | None) -> None:
        """Remove the row of `meta.rejects` for a file that an earlier run set aside whole."""
        if earlier and earlier.status == "rejected":
            self.transaction.drop([_file_reject_owner(file)], [REJECTS])

    def _load_content(self, file: TrialFile, earlier: Source | None, digest: str, stored: BinaryIO) -> Source:
        """Load a readable file in place of its earlier rows, unless the lake has this content already.

        Returns the file's new record.
        """
        size = file.entry.size
        stamp = file.entry.stamp
        self._drop_file_reject(file, earlier)
        held = self._content(earlier.owner) if earlier else None
        if earlier and held and held.path == file.path:  # the lake has rows that were read from this path
            if earlier.owner == digest and earlier.status != "rejected":
                self.counts.unchanged += 1
                return Source(size, stamp, earlier.status, digest, counts=earlier.counts)
            self.transaction.drop([earlier.owner], held.tables)
            self.transaction.delete(CONTENTS, earlier.owner)
            self.counts.replaced += 1
        if original := self._content(digest):
            self.counts.duplicates += 1
            return Source(size, stamp, "duplicate", digest, counts={"copy_of": original.path})
        self.transaction.put(CONTENTS, digest, TrialContent(file.path))
        trial = self._write_rows(stored, file.path, digest)
        self.loaded[digest] = trial
        self.counts.loaded += 1
        self.counts.messages += trial.messages
        self.counts.recovered += trial.recovered
        self.counts.rejected_lines += trial.rejected
        stored_counts: dict[str, int | str] = {"messages": trial.messages, "rejected_lines": trial.rejected}
        return Source(size, stamp, "partial" if trial.rejected else "loaded", digest, counts=stored_counts)

    def _write_rows(self, stored: BinaryIO, path: str, owner: str) -> trial_rows.TrialRowBuilder:
        trial = trial_rows.TrialRowBuilder(path)
        bad_time = ""
        with metadata_file.unpacked(stored) as stream:
            for block in message_rows.read_blocks(stream, path):
                bad_time = bad_time or block.bad_time
                reported = block.rejects[: max(_REPORTED_LINES - trial.rejected, 0)]
                self.counts.problems += [
                    f"{path}: line {reject.line}: {reject.reason}" for reject in reported
                ]
                trial.rejected += len(block.rejects)
                trial.add(block.rows)
                self.writer.add(owner, block.rows)
                self.writer.reject(owner, block.rejects)
        if bad_time:
            self.counts.notices.append(f"{path}: {bad_time} is no ISO 8601 time; such times are NULL")
        return trial


def _check_and_digest(stored: BinaryIO, file: TrialFile) -> str | None:
    """Return the digest of a trial's content, or None for a JSON file of another kind.

    Every fault that sets a whole file aside is raised here, before any of its rows is written.
    """
    with metadata_file.unpacked(stored) as stream:
        try:
            first = metadata_file.first_document(stream)
        except BadInputError:
            if file.must_be_trial:
                raise
            return None
    if not file.must_be_trial and not _MESSAGE_KEYS & (first or {}).keys():
        return None
    if first is None:
        raise BadInputError("the file is empty")
    digest = xxhash.xxh3_128()
    with metadata_file.unpacked(stored) as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _file_reject_owner(file: TrialFile) -> str:
    """Return the owner of a whole file's reject. It comes from the path, as there is no content digest."""
    return "path-" + xxhash.xxh3_64_hexdigest(file.path.encode())
