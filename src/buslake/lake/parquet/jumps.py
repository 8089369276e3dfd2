"""Where a delta-encoded column has to begin a new page.

fastparquet misreads deltas that are packed wider than 28 bits, and gives no error. A page begins with
a whole value, so a jump that falls between two pages is never packed.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

WIDEST_DELTA = 28
_JUMP = 1 << (WIDEST_DELTA - 1)
"""Steps of less than this, up or down, differ from each other by less than the widest delta."""
_ROWS_PER_PAGE = 64
"""With fewer than this, the pages' headers cost more than plain values would."""


def page_starts(values: NDArray[Any]) -> list[int]:
    """The rows at which a page must begin. The first is 0."""
    steps = np.diff(values)
    return [0, *(np.flatnonzero((steps >= _JUMP) | (steps <= -_JUMP)) + 1).tolist()]


def are_too_many(pages: int, rows: int) -> bool:
    """Whether a column is better stored plain than in so many pages."""
    return pages > 1 + rows // _ROWS_PER_PAGE


def chunked_by_page(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column of integers or times with a chunk for each page."""
    whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    starts = page_starts(np.from_dlpack(whole.drop_null().cast(pa.int64())))  # to_numpy would import pandas
    if whole.null_count and len(starts) > 1:
        starts = [0, *np.flatnonzero(whole.is_valid())[starts[1:]].tolist()]
    ends = [*starts[1:], len(whole)]
    return pa.chunked_array([whole[start:end] for start, end in zip(starts, ends, strict=True)])
