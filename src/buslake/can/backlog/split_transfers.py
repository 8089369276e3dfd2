"""Transfers that begin in one log and end in the next.

Each log's record keeps the segments at its two edges. Joining them afterwards, from those records
alone, gives the same rows whichever batch or run each log came in.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import xxhash
from msgspec.structs import replace

from buslake.can.backlog.planning import Context, codebook_of, is_outdated
from buslake.can.records import INPUTS, PROFILES, Log, Profile, Seam, all_logs, seams_of
from buslake.lake.transaction import Transaction


def join_transfers(context: Context, device: str, own: frozenset[str]) -> None:
    """Bring the seams at the start of the `own` logs up to date with their neighbours and with the DBCs."""
    with context.lake.transaction("backlog") as transaction:
        snapshot = transaction.snapshot
        logs, seams = all_logs(snapshot, device), snapshot.items(seams_of(device))
        pairs = {after.id: (before, after) for before, after in _neighbours(logs)}

        def is_stale(before: Log, after: Log) -> bool:
            if not (seam := seams.get(after.id)):
                return before.id in own or after.id in own
            changed = seam.edges != _edges(before, after)
            return after.id in own and (
                changed or is_outdated(context, snapshot, device, after, seam.profile)
            )

        stale = [pair for pair in pairs.values() if is_stale(*pair)]
        for log_id in own & seams.keys() - pairs.keys():
            profile = snapshot.get(PROFILES, seams[log_id].profile) or Profile([], {})
            if profile.uses.keys() <= context.library.present:  # the rows of an absent DBC stay
                transaction.delete(seams_of(device), log_id)
                tables = (f"{device}/{table}" for use in profile.uses.values() for table in use.tables)
                transaction.drop([_owner(log_id)], tables)
                del seams[log_id]
        if stale:
            seams |= _join(context, transaction, device, stale, seams)
        _count_broken(transaction, logs, seams)
        transaction.commit()


def _neighbours(logs: dict[str, Log]) -> Iterator[tuple[Log, Log]]:
    """Counters restart when a logger loses its battery, so time decides between logs that share them."""
    open_ended: defaultdict[tuple[int | None, int | None], list[Log]] = defaultdict(list)
    for log in logs.values():
        if log.tail and log.session is not None and log.split is not None:
            open_ended[log.session, log.split + 1].append(log)
            open_ended[log.session + 1, 1].append(log)
    for log in logs.values():
        if log.head and log.span:
            start = log.span[0]
            earlier = [
                (b.span[1], b.content, b)
                for b in open_ended[log.session, log.split]
                if b.span and b.span[0] < start
            ]
            if earlier:
                yield min(earlier, key=lambda found: (abs(found[0] - start), found[1]))[2], log


def _edges(before: Log, after: Log) -> str:
    return xxhash.xxh3_64_hexdigest(before.id.encode() + before.tail + after.head)


def _owner(log_id: str) -> str:
    return f"{log_id}+"


def _join(
    context: Context,
    transaction: Transaction,
    device: str,
    pairs: list[tuple[Log, Log]],
    earlier: dict[str, Seam],
) -> dict[str, Seam]:
    # The kernels take a while to load, and a run with nothing to do should not wait for them.
    from buslake.can.backlog.replacement import replace_rows
    from buslake.can.decode.sorting import sort_frames
    from buslake.can.decode.writer import Output, write_streams
    from buslake.can.frames import Frames, join

    outputs = []
    for before, after in pairs:
        codebook = codebook_of(context, after.path, device)
        frames = sort_frames(
            join([Frames.unpack(before.tail), Frames.unpack(after.head)]), codebook, transfers_only=True
        )
        outputs.append(Output(_owner(after.id), after.stem, codebook, frames))
    write_streams(transaction, device, outputs)
    seams = {}
    for (before, after), output in zip(pairs, outputs, strict=True):
        previous = earlier[after.id].profile if after.id in earlier else None
        profile = replace_rows(transaction, context.library, device, output, previous, after.span)
        seams[after.id] = Seam(before.id, _edges(before, after), profile, output.log.counts["transfers"])
        transaction.put(seams_of(device), after.id, seams[after.id])
    return seams


def _count_broken(transaction: Transaction, logs: dict[str, Log], seams: dict[str, Seam]) -> None:
    """A transfer counts as broken in both of its logs until it is joined."""
    mended: Counter[str] = Counter()
    for log_id, seam in seams.items():
        mended.update({log_id: seam.joined, seam.before: seam.joined})
    for log in logs.values():
        source = transaction.snapshot.get(INPUTS, log.path) if log.head or log.tail else None
        counts = {
            "broken_transfers": max(0, log.broken_transfers - mended[log.id]),
            "joined_transfers": seams[log.id].joined if log.id in seams else 0,
        }
        if source and source.owner == log.id and source.counts | counts != source.counts:
            transaction.put(INPUTS, log.path, replace(source, counts=source.counts | counts))
