"""The choice of files to merge while more keep coming."""

import itertools

import pytest

from buslake.lake.log.records import DataFile
from buslake.lake.upkeep.tiers import FULL_BYTES, SMALL_BYTES, due_groups


def file_of(rows):
    return DataFile(2000 + 5 * rows, "schema", (("owner", rows),))


@pytest.mark.parametrize(
    ("rows", "most_rewrites"), [(1, 4), (790, 4), (100_000, 1), (SMALL_BYTES // 5, 0)], ids=str
)
def test_ten_thousand_commits_leave_few_small_files_and_rewrite_no_row_often(rows, most_rewrites):
    files, rewritten, serial = {}, 0, itertools.count()
    for _ in range(200):
        files |= {f"t/2024/01/02/{next(serial):06}": file_of(rows) for _ in range(50)}
        while groups := list(due_groups("t", files, today="2024/01/02")):
            for group in groups:
                merged = file_of(sum(files.pop(key).rows for key in group))
                assert merged.size < FULL_BYTES + SMALL_BYTES
                files[f"{min(group)}m"] = merged
                rewritten += merged.rows
        files = {key: file for key, file in files.items() if file.size < SMALL_BYTES}
        assert len(files) <= 30
    assert rewritten <= most_rewrites * rows * 10_000


def test_a_day_that_is_over_becomes_one_file_and_no_group_spans_days_or_schemas():
    files = {f"t/2024/01/0{day}/{rows}": file_of(rows) for day in (1, 2, 3) for rows in (1, 500)}
    files["t/2024/01/01/other"] = DataFile(1, "another schema", (("owner", 1),))
    assert [list(group) for group in due_groups("t", files, today="2024/01/03")] == [
        ["t/2024/01/01/1", "t/2024/01/01/500"],
        ["t/2024/01/02/1", "t/2024/01/02/500"],
    ]
