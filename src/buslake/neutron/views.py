"""The `neutron` tables in SQL."""

from collections.abc import Iterator

from buslake.lake.relations import Relation
from buslake.lake.snapshot import Snapshot

SOURCE_COLUMNS: dict[str, str] = {}


def relations(snapshot: Snapshot) -> Iterator[Relation]:
    yield from ()
