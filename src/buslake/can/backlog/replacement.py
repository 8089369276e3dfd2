"""Putting decoded frames in the lake in place of an earlier decoding of the same frames."""

import msgspec
import xxhash

from buslake.can.decode.writer import LogOutput
from buslake.can.inputs.dbc_set import DatabaseSet
from buslake.can.records import ADOPTION, DECODINGS, KIND, DbcDecoding, Decoding
from buslake.can.vendor_rows import supersede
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

    `earlier` is the key of the decoding that it replaces. Adopted rows go where they lie within `span`,
    the first and last time of the log, in a table that the log writes.
    """
    digests = output.router.digests(output.log.keys)
    by_dbc = {
        name: DbcDecoding(digests.get(name, ""), sorted(output.tables[name]))
        for name in sorted({*digests, *output.tables})
    }
    written = {table for dbc in by_dbc.values() for table in dbc.tables}
    before = transaction.snapshot.get(DECODINGS, earlier) if earlier else None
    if before:
        for name, dbc in before.by_dbc.items():
            kept = []
            if _is_missing(dbcs, name):
                # Its rows have no successor and stay, unless a renamed DBC now writes the same table.
                kept = [table for table in dbc.tables if table not in written]
            transaction.drop(
                [output.owner], (f"{device}/{table}" for table in dbc.tables if table not in kept)
            )
            if kept:  # they are decoded again when the DBC is back, since the log may have grown by then
                by_dbc[name] = DbcDecoding(digests.get(name, ""), sorted({*kept, *output.tables[name]}))
    if span and transaction.get(ADOPTION, KIND):
        for table in written:
            supersede(transaction, f"{device}/{table}", *span)
    decoding = Decoding(output.log.keys, by_dbc)
    key = xxhash.xxh3_64_hexdigest(msgspec.json.encode(decoding))
    transaction.declare(DECODINGS, key, decoding)
    return key


def _is_missing(dbcs: DatabaseSet, name: str) -> bool:
    """Tell whether a DBC was taken away, or has lost a message to a line that cannot be read."""
    if name in dbcs.databases:
        return not dbcs.databases[name].is_whole
    return name != NO_DBC and not dbcs.is_present(name)
