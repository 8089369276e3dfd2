"""Decoding one batch of logs and committing it."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePosixPath

import pyarrow as pa
import xxhash
from msgspec.structs import replace

from buslake.can.backlog import duplicates as identity
from buslake.can.backlog.diagnosis import Findings
from buslake.can.backlog.planning import BATCH_BYTES, Batch, Context, codebook_of, is_outdated
from buslake.can.backlog.replacement import NO_DBC, replace_rows
from buslake.can.days import write_by_day
from buslake.can.decode.sorting import sort_frames
from buslake.can.decode.writer import Output, write_streams
from buslake.can.inputs.folder import device_name, device_of, parse_control
from buslake.can.logs.containers import MAX_LOG_BYTES, PasswordError, unwrap
from buslake.can.logs.mdf.reader import read_mdf
from buslake.can.records import COUNTS, INPUTS, KIND, Log, homes_of, logs_of, unannounced_of
from buslake.errors import BadInputError
from buslake.lake.log.records import REJECTS, Source, safe_name
from buslake.lake.rejects import Reject, write_rejects
from buslake.lake.transaction import Transaction
from buslake.storage import open_parent, open_store
from buslake.storage.base import Entry
from buslake.version import VERSION

_HELD_BYTES = 2 * BATCH_BYTES  # reached only by logs that unpack to far more than their size


def decode_batch(batch: Batch) -> Findings:
    """Decode a batch of logs, and commit their rows together with the record that they were read."""
    context, findings = batch.context, Findings(str(batch))
    store, snapshot = open_store(context.root), context.lake.log.head()
    # An earlier attempt, or another writer, may have read some of them since the plan was made.
    unread = [
        entry
        for entry, planned in batch.logs.items()
        if (source := snapshot.get(INPUTS, store.url(entry.key))) == planned
        or not (source and source.matches(entry))
    ]
    reads = store.read_ahead([entry for entry in unread if entry.size <= MAX_LOG_BYTES])

    def decode(transaction: Transaction) -> None:
        work = _Work(context, transaction, findings)
        while unread and work.held_bytes < _HELD_BYTES:
            entry = unread.pop(0)
            work.add(entry, store.url(entry.key), next(reads) if entry.size <= MAX_LOG_BYTES else _too_large)
        work.write()

    while unread:
        with context.lake.transaction("backlog") as transaction:
            _decoders(context.workers).submit(decode, transaction).result()
            transaction.commit()
    return findings


@cache
def _decoders(workers: int) -> ThreadPoolExecutor:
    """Only these threads ever hold frames. More batches are under way, but they wait on storage."""
    return ThreadPoolExecutor(workers, thread_name_prefix="buslake-decoder")


def _too_large() -> bytes:
    raise BadInputError(f"it is larger than the limit of {MAX_LOG_BYTES >> 30} GiB for one log")


@dataclass
class _Decoding:
    family: str
    log: Log
    output: Output
    tables: dict[str, pa.Table]


class _Work:
    """The logs of one transaction. Their frames are held, sorted, so that each table gets one file."""

    def __init__(self, context: Context, transaction: Transaction, findings: Findings) -> None:
        self._context, self._transaction, self._findings = context, transaction, findings
        self._held: defaultdict[str, dict[str, _Decoding]] = defaultdict(dict)
        self._rejects: list[tuple[str, Reject]] = []
        self.held_bytes = 0

    def add(self, entry: Entry, path: str, read: Callable[[], bytes]) -> None:
        earlier = self._transaction.get(INPUTS, path)
        source = Source(entry.size, entry.stamp, "loaded", run=self._context.run)
        try:
            source = self._add(entry, path, read, source)
        except (FileNotFoundError, PermissionError) as error:  # not the content's fault, so not recorded
            self._findings.failures.append(
                f"{entry.key}: could not be read: {error.strerror or 'it is gone'}"
            )
            return
        except BadInputError as error:
            settings = self._context.password_version if isinstance(error, PasswordError) else VERSION
            source = replace(source, status="rejected", settings=settings, note=str(error))
            self._rejects.append((path, Reject(path, str(error), bytes_lost=entry.size)))
        if earlier and earlier.status in ("rejected", "partial"):
            self._transaction.drop([path], [REJECTS])
        self._transaction.put(INPUTS, path, source)

    def write(self) -> None:
        transaction = self._transaction
        for device, held in self._held.items():
            write_streams(transaction, device, [decoding.output for decoding in held.values()])
            for decoding in held.values():
                self._finish(device, decoding)
        write_rejects(transaction, KIND, self._rejects)

    def _add(self, entry: Entry, path: str, read: Callable[[], bytes], source: Source) -> Source:
        context, transaction = self._context, self._transaction
        data = unwrap(read(), self._password)
        recording = read_mdf(data, context.zone)
        trusted = memoryview(data)[: recording.trusted_bytes]
        mark = identity.fingerprint(trusted, recording)
        device = device_name(recording.device) if recording.device else device_of(context.root, entry.key)
        device, family = transaction.get(homes_of(mark.content), mark.content) or (device, mark.family)
        transaction.put(homes_of(mark.content), mark.content, (device, family))
        relatives = transaction.get(logs_of(device), family) or []
        known, succeeds = identity.recognise(trusted, recording, mark, path, relatives, self._reread)
        is_current = not known or succeeds or known.content == mark.content
        del data, trusted  # a large log's bytes must go before its frames are copied
        counts: dict[str, int | str] = {"device": device, "digest": mark.content}
        if recording.session is not None and recording.split is not None:
            counts |= {"session": recording.session, "split": recording.split}
        owner = known.id if known else xxhash.xxh3_64_hexdigest(f"{mark.content} {path}".encode())
        source = replace(source, owner=owner, counts=counts)
        if not known or succeeds or (is_current and self._is_outdated(device, known)):
            frames = sort_frames(recording.frames, codebook := codebook_of(context, path, device))
            stem = safe_name(PurePosixPath(entry.key).stem, 60)
            if recording.session is not None:
                stem = f"{recording.session:08d}_{recording.split:08d}"
            log = Log(
                *(
                    owner,
                    path,
                    stem,
                    mark.content,
                    recording.whole_bytes,
                    recording.trusted_bytes,
                    mark.digest,
                    mark.rungs,
                ),
                profile=known.profile if known else "",
                span=frames.span or _span_of(recording.tables),
                can_grow=recording.can_grow,
                zone=recording.zone,
                session=recording.session,
                split=recording.split,
                broken_transfers=frames.counts["broken_transfers"],
                head=frames.head,
                tail=frames.tail,
            )
            self._hold(
                device,
                _Decoding(family, log, Output(log.id, stem, codebook, frames), recording.tables),
                known,
            )
            self.held_bytes += recording.frames.rows.nbytes + recording.frames.heap.nbytes
            self.held_bytes += sum(table.nbytes for table in recording.tables.values())
            source = replace(source, note="; ".join(recording.notices))
        elif known.path != path or not is_current:
            source = replace(
                source, status="duplicate", note=f"its frames are already in the lake, from {known.path}"
            )
        else:  # only its time changed
            kept = transaction.get(INPUTS, path) or source
            source = replace(source, note=kept.note, counts=kept.counts | counts, run="")
        if recording.damage and is_current:
            lost = Reject(
                path, recording.damage, offset=recording.whole_bytes, bytes_lost=recording.lost_bytes
            )
            self._rejects.append((path, lost))
            source = replace(source, status="partial", note=recording.damage)
        return source

    def _hold(self, device: str, decoding: _Decoding, known: Log | None) -> None:
        transaction, log = self._transaction, decoding.log
        self._held[device][log.id] = decoding
        self._record(device, decoding.family, log)
        if known and known.path != log.path and (source := transaction.get(INPUTS, known.path)):
            if source.owner == log.id:
                counts = {name: value for name, value in source.counts.items() if name not in COUNTS}
                note = f"its frames are in the lake, from {log.path}"
                transaction.put(
                    INPUTS, known.path, replace(source, status="duplicate", note=note, counts=counts)
                )
            if source.owner == log.id and source.status == "partial":
                transaction.drop([known.path], [REJECTS])
                self._rejects = [pair for pair in self._rejects if pair[0] != known.path]
        if self._context.announce and log.span and not (known and known.content == log.content):
            waiting = transaction.get(unannounced_of(device), log.id)
            since = known.span[1] + 1 if known and known.span else log.span[0]
            transaction.put(unannounced_of(device), log.id, since if waiting is None else waiting)

    def _finish(self, device: str, decoding: _Decoding) -> None:
        transaction, log, output = self._transaction, decoding.log, decoding.output
        for name, table in decoding.tables.items():
            write_by_day(transaction, f"{device}/{name}", log.stem, table, log.id)
            output.tables[NO_DBC].add(name)
            output.log.counts["rows"] += table.num_rows
        profile = replace_rows(transaction, self._context.library, device, output, log.profile, log.span)
        self._record(device, decoding.family, replace(log, profile=profile))
        if source := transaction.get(INPUTS, log.path):
            counts = source.counts | {name: output.log.counts[name] for name in COUNTS}
            transaction.put(INPUTS, log.path, replace(source, counts=counts))
        self._findings.unknown.update(output.log.unknown)

    def _record(self, device: str, family: str, log: Log) -> None:
        others = [
            other for other in self._transaction.get(logs_of(device), family) or [] if other.id != log.id
        ]
        self._transaction.put(logs_of(device), family, [*others, log])

    def _is_outdated(self, device: str, log: Log) -> bool:
        if log.id in self._held[device]:
            return False
        return is_outdated(self._context, self._transaction.snapshot, device, log, log.profile)

    def _reread(self, log: Log) -> bytes | None:
        with suppress(FileNotFoundError, PermissionError, BadInputError):
            store, key = open_parent(log.path)
            return unwrap(store.read(key), self._password)
        return None

    @cached_property
    def _passwords(self) -> dict[str, str]:
        if not (entry := self._context.passwords):
            return {}
        content = parse_control(entry.key, open_store(self._context.root).read(entry.key), dict[str, str], [])
        return {device.strip().upper(): password for device, password in content.items()}

    def _password(self, device: str) -> str | None:
        return self._passwords.get(device, self._passwords.get("DEFAULT"))


def _span_of(tables: dict[str, pa.Table]) -> tuple[int, int] | None:
    times = [table["t"][row].value for table in tables.values() for row in (0, -1)]
    return (min(times), max(times)) if times else None
