"""Which small files to merge while more keep coming, so that no row is rewritten often.

A file's *tier* is the number of digits in its count of rows. Ten files of one tier make a file of a
higher one, so a row is rewritten at most once per tier, and once more when its day is over.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from buslake.lake.log.records import DataFile, day_folder_of

SMALL_BYTES = 8 << 20
FULL_BYTES = 32 << 20
"""Fewer than ten files are merged too, if they have this much together."""
FILES_PER_TIER = 10
_MOST_FILES = 500


def due_groups(table: str, files: Mapping[str, DataFile], today: str) -> Iterator[dict[str, DataFile]]:
    """The groups of a table's files that are worth merging now, each in the order of its names.

    `today` is the `YYYY/MM/DD` folder that still gets files. The earlier ones have no tiers.
    """
    alike: defaultdict[tuple[str, str, int], list[str]] = defaultdict(list)
    for key, file in files.items():
        if file.size < SMALL_BYTES:
            folder = key.rpartition("/")[0]
            is_over = folder != table and day_folder_of(key) < today
            alike[folder, file.schema, 0 if is_over else len(str(file.rows))].append(key)
    for (_, _, tier), keys in alike.items():
        group: dict[str, DataFile] = {}
        size = 0
        for key in sorted(keys):
            group[key] = files[key]
            size += files[key].size
            if size >= FULL_BYTES or len(group) == _MOST_FILES:
                yield group
                group = {}
                size = 0
        if len(group) >= (FILES_PER_TIER if tier else 2):
            yield group
