"""The `meta` tables that describe any lake."""

from collections.abc import Iterator, Sequence
from functools import partial

from buslake.lake.log.records import FILES, REJECT_COLUMNS, REJECTS, SOURCES, sources_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Columns, Listing, Relation, Scanner

_SOURCES = {
    "kind": "VARCHAR",
    "path": "VARCHAR",
    "size_bytes": "BIGINT",
    "status": "VARCHAR",
    "note": "VARCHAR",
}
_TABLES = {
    "name": "VARCHAR",
    "folder": "VARCHAR",
    "files": "BIGINT",
    "rows": "BIGINT",
    "size_bytes": "BIGINT",
}


def relations(snapshot: Snapshot, others: Sequence[Relation], counts: Columns) -> Iterator[Relation]:
    """`counts` are the columns that the sources add to `meta.sources`."""
    yield Relation("meta", "rejects", lambda s: s.scan(REJECTS, empty=REJECT_COLUMNS), [FILES + REJECTS])
    kinds = [SOURCES + kind for kind in snapshot.names(SOURCES)]
    yield Relation("meta", "sources", partial(_sources, counts), kinds)
    read = sorted({section for relation in others for section in relation.sections})
    yield Relation("meta", "tables", partial(_tables, others), read, reads_files=False)


def _sources(counts: Columns, scanner: Scanner) -> Listing:
    rows = (
        {"kind": kind, "path": path, "size_bytes": s.size, "status": s.status, "note": s.note or None}
        | s.counts
        for kind in scanner.snapshot.names(SOURCES)
        for path, s in scanner.snapshot.items(sources_of(kind)).items()
    )
    return Listing(_SOURCES | dict(counts), rows)


def _tables(others: Sequence[Relation], scanner: Scanner) -> Listing:
    """A row per relation. One that is computed from other relations has no files of its own to count."""
    totals: dict[str, tuple[int, int, int]] = {}
    rows: list[dict[str, object]] = []
    for relation in others:
        folders = relation.folders
        for folder in set(folders).difference(totals):
            files = scanner.files(folder).values()
            totals[folder] = (len(files), sum(f.rows for f in files), sum(f.size for f in files))
        row: dict[str, object] = {"name": relation.full_name.removeprefix("main.")}
        if folders:
            sums = map(sum, zip(*(totals[folder] for folder in folders), strict=True))
            row |= dict(zip(("files", "rows", "size_bytes"), sums, strict=True))
            row["folder"] = folders[0] if len(folders) == 1 else None
        rows.append(row)
    return Listing(_TABLES, rows)
