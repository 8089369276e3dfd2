"""Putting decoded frames in the lake in place of an earlier decoding of the same frames.

Rows go only where they have a successor, or where the DBC that made them has been edited to say otherwise.
"""

from collections import defaultdict
from collections.abc import Iterable

import msgspec
import xxhash

from buslake.can.decode.routing import Router
from buslake.can.decode.table_names import is_later
from buslake.can.decode.writer import LogOutput
from buslake.can.inputs.dbc_set import DatabaseSet
from buslake.can.records import ADOPTION, DECODINGS, KIND, DbcDecoding, Decoding, split_share
from buslake.can.vendor.takeover import take_over_written
from buslake.lake.lake import Lake
from buslake.lake.parquet.selection import Rows
from buslake.lake.transaction import Transaction

NO_DBC = ""
"""Stands for the DBC of tables that were decoded before they were logged."""


def replace_rows(
    transaction: Transaction,
    dbcs: DatabaseSet,
    device: str,
    output: LogOutput,
    earlier: str | None,
    span: tuple[int, int] | None,
) -> str:
    """Drop the rows that `output` succeeds, record its decoding, and return that record's key.

    `earlier` is the key of the decoding that it replaces, and `span` the first and last time of the log.
    """
    before = (transaction.snapshot.get(DECODINGS, earlier) if earlier else None) or Decoding([], {})
    router, shares = output.router, output.tables
    spared = _mutilated(router, (share for dbc in before.by_dbc.values() for share in dbc.tables))
    has_adopted = bool(span and transaction.get(ADOPTION, KIND))  # the vendor's rows have that signal too
    withheld = _mutilated(router, set().union(*shares.values())) if spared or has_adopted else set()
    for share in withheld:
        table, tag = split_share(share)
        transaction.withhold(f"{device}/{table}", Rows([output.owner + tag]))
    for own in shares.values():
        own -= withheld
    written = set().union(*shares.values())
    is_held_back = False
    for name, dbc in before.by_dbc.items():
        # A missing DBC's rows are decoded again when it is back, since the log may have grown by then.
        kept = (
            set(dbc.tables) - written
            if _is_missing(dbcs, name)
            else _in_former_unit(router, dbc.tables, written | withheld)
        )
        is_held_back |= bool(kept) and name in dbcs.databases and _is_missing(dbcs, name)
        kept |= spared.intersection(dbc.tables)
        for table, tag in map(split_share, set(dbc.tables) - kept):
            transaction.drop([output.owner + tag], [f"{device}/{table}"])
        if kept:
            shares[name] |= kept
    digests = router.digests(output.log.keys)
    by_dbc = {
        name: DbcDecoding(digests.get(name, ""), sorted(shares[name])) for name in sorted({*digests, *shares})
    }
    decoding = Decoding(output.log.keys, by_dbc, is_stale=bool(spared or withheld or is_held_back))
    key = xxhash.xxh3_64_hexdigest(msgspec.json.encode(decoding))
    transaction.declare(DECODINGS, key, decoding)
    return key


def replace_vendor_rows(
    lake: Lake, transaction: Transaction, device: str, outputs: Iterable[LogOutput]
) -> int:
    """Drop the vendor's rows that are frames of some logs, after `replace_rows`. Returns how many."""
    logs = {output.owner: (output.stem, set().union(*output.tables.values())) for output in outputs}
    return take_over_written(lake, transaction, device, logs)


def _is_missing(dbcs: DatabaseSet, name: str) -> bool:
    """Tell whether a DBC was taken away, or has lost a message to a line that cannot be read."""
    if name in dbcs.databases:
        return not dbcs.databases[name].is_whole
    return name != NO_DBC and not dbcs.is_present(name)


def _mutilated(router: Router, shares: Iterable[str]) -> set[str]:
    """The shares of messages that have lost a signal to a line that cannot be read."""
    return {share for share in shares if (origin := router.origin(share)) and origin.is_mutilated}


def _in_former_unit(router: Router, before: list[str], written: set[str]) -> set[str]:
    """The shares of tables whose message has moved on to a later table, because it now has another unit."""
    if not (left := set(before) - written):
        return set()
    now: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for origin in map(router.origin, written):
        if origin and not origin.is_inherited:
            now[origin.bus, origin.message].add(origin.table)
    origins = ((share, router.origin(share)) for share in left)
    return {
        share
        for share, o in origins
        if o and any(is_later(table, o.table) for table in now[o.bus, o.message])
    }
