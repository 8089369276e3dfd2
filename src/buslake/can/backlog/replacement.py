"""Putting decoded frames in the lake in place of an earlier decoding of the same frames."""

import msgspec
import xxhash

from buslake.can.decode.writer import Output
from buslake.can.inputs.dbc_set import Library
from buslake.can.records import ADOPTION, KIND, PROFILES, Profile, Use
from buslake.can.takeover import supersede
from buslake.lake.transaction import Transaction

NO_DBC = ""
"""Stands for the DBC of tables that were decoded before they were logged."""


def replace_rows(
    transaction: Transaction,
    library: Library,
    device: str,
    output: Output,
    earlier: str | None,
    span: tuple[int, int] | None,
) -> str:
    """Drop the rows that `output` succeeds, and return the digest of its profile.

    Rows that came from a DBC which is now absent, or has lost a message to a typo, have no successor.
    They stay, unless another DBC now writes the same table: that is a DBC under a new name. Adopted
    rows go where they lie within `span`, the first and last time of the log, in a table that it writes.
    """
    effects = output.codebook.effects(output.log.keys)
    uses = {
        name: Use(effects.get(name, ""), sorted(output.tables[name]))
        for name in sorted({*effects, *output.tables})
    }
    written = {table for use in uses.values() for table in use.tables}
    if before := transaction.snapshot.get(PROFILES, earlier) if earlier else None:
        for name, use in before.uses.items():
            database = library.databases.get(name)
            absent = not database.is_whole if database else name != NO_DBC and name not in library.present
            kept = [table for table in use.tables if absent and table not in written]
            transaction.drop(
                [output.owner], (f"{device}/{table}" for table in use.tables if table not in kept)
            )
            if kept:  # they are decoded again when the DBC is back, since the log may have grown by then
                uses[name] = Use(effects.get(name, ""), sorted({*kept, *output.tables[name]}))
    if span and transaction.get(ADOPTION, KIND):
        for table in written:
            supersede(transaction, f"{device}/{table}", *span)
    profile = Profile(output.log.keys, uses)
    digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode(profile))
    transaction.declare(PROFILES, digest, profile)
    return digest
