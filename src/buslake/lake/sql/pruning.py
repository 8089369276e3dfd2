"""Letting DuckDB leave out the files that a filter on time rules out.

DuckDB takes statistics for a whole `read_parquet`, but not for each of its files. So a view is a
union of reads, each of which declares the true span of its files, and the optimiser drops those
that no row of the result can come from. Which files share a read decides only how much is dropped:
no grouping can change a result.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from buslake.lake.log.records import DataFile

Span = tuple[int, int]

_DAY_US = 86_400_000_000
_MAX_READS = 256
_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?")


def span_of(file: DataFile) -> Span | None:
    """Bounds of a file's times, in microseconds. Another tool may write its file anew, with more of that day."""
    if file.digest or not file.span:
        return file.span
    first, last = file.span
    return first - first % _DAY_US, last - last % _DAY_US + _DAY_US - 1


def instants_in(text: str) -> list[int]:
    """The dates and times that are written in a query or a plan, in microseconds and in order."""
    found = set()
    for written in _TIME.findall(text):
        with suppress(ValueError):
            found.add((datetime.fromisoformat(written) - datetime(1970, 1, 1)) // timedelta(microseconds=1))
    return sorted(found)


def group(spans: Mapping[str, Span], instants: Sequence[int] | None, is_local: bool) -> list[list[str]]:
    """Share files among reads, earliest first: cut at the instants that a query names, or else evenly."""
    groups: defaultdict[object, list[str]] = defaultdict(list)
    keys = sorted(spans, key=spans.__getitem__)
    if instants is not None and len(instants) < _MAX_READS // 2:
        for key in keys:
            groups[bisect_left(instants, spans[key][0]), bisect_right(instants, spans[key][1])].append(key)
        if len(groups) <= _MAX_READS:
            return list(groups.values())
    # Planning a read costs as much as opening a few files on a disk, and far less than one on a network.
    reads = min(math.sqrt(len(keys)) * (1 if is_local else 6), _MAX_READS)
    size = math.ceil(len(keys) / max(reads, 1)) or 1
    return [keys[start : start + size] for start in range(0, len(keys), size)]
