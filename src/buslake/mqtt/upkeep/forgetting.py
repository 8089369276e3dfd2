"""Forgetting trials. A file is the unit: its age is that of its last message."""

from collections import defaultdict
from datetime import datetime, time

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from buslake.lake.log.records import REJECTS, InputRecord
from buslake.lake.parquet.selection import Condition, Mask, Rows, is_in
from buslake.lake.upkeep.erasure import Erasure
from buslake.mqtt.records import (
    CONTENTS,
    INPUTS,
    MESSAGES,
    TRIALS,
    ForgottenPart,
    TrialContent,
    file_reject_owner,
)
from buslake.mqtt.row_selection import rows_of


def forget_trials(erasure: Erasure) -> None:
    selectors, snapshot = erasure.selectors, erasure.transaction.snapshot
    if selectors.device or selectors.run:
        return
    sources = snapshot.items(INPUTS)
    selected = {path: source for path, source in sources.items() if selectors.has_input(path)}
    trial = selectors.trial
    named = {path for path in selected if not trial or path == trial or path.endswith(f"/{trial}")}
    contents = snapshot.items(CONTENTS)
    candidates = {source.owner for source in selected.values()} & contents.keys()
    parts = {selected[path].owner: ForgottenPart() for path in named if selected[path].owner in contents}
    if trial:
        parts = _holding_trial(erasure, trial, candidates) | parts
    if selectors.tables is not None:
        parts = {
            owner: part
            for owner, part in parts.items()
            if set(selectors.tables) & set(contents[owner].tables)
        }
    erasure.recognised |= bool(parts or (named and selectors.tables is None))
    if selectors.before:
        old = _ended_before(erasure, datetime.combine(selectors.before, time()))
        parts = {owner: part for owner, part in parts.items() if owner in old}
    # The other tables are made from mqtt.messages, so they go with it.
    table = "" if selectors.has_table(MESSAGES) else min(selectors.tables or [""])
    by_part: defaultdict[ForgottenPart, dict[str, TrialContent]] = defaultdict(dict)
    for owner, part in parts.items():
        part = replace(part, table=table)
        if not contents[owner].is_forgotten and part not in contents[owner].forgotten_parts:
            by_part[part][owner] = contents[owner]
    for part, chosen in by_part.items():
        _forget(erasure, part, chosen)
    for path, source in sources.items():
        is_unread = path in named and source.status == "rejected" and not selectors.before
        if is_unread and selectors.has_table(REJECTS):
            erasure.drop(REJECTS, Rows([file_reject_owner(path)]), Rows(conditions=(is_in("path", [path]),)))
        if source.owner in by_part.get(ForgottenPart(), {}) or (is_unread and not table):
            erasure.inputs.add(path)
            erasure.transaction.drop([file_reject_owner(path)], [REJECTS])
            erasure.transaction.put(
                INPUTS, path, InputRecord(source.size, source.stamp, "forgotten", source.owner)
            )


def _holding_trial(erasure: Erasure, trial_id: str, owners: set[str]) -> dict[str, ForgottenPart]:
    """What each file holds of a trial: all its lines, or only some if it has other trials' too."""
    with_id = Rows(owners, conditions=(is_in("trial_id", [trial_id]),))
    parts = dict.fromkeys(erasure.count(MESSAGES, with_id), ForgottenPart(trial_id=trial_id))
    if mainly := set(erasure.count(TRIALS, with_id)):
        main = ForgottenPart(trial_id=trial_id, is_main_trial=True)
        ((_, its_rows),) = rows_of(erasure.transaction, main, mainly, (MESSAGES,))
        its_own, all_rows = erasure.count(MESSAGES, its_rows), erasure.count(MESSAGES, Rows(mainly))
        parts |= {owner: ForgottenPart() if its_own[owner] == all_rows[owner] else main for owner in mainly}
    return parts


def _ended_before(erasure: Erasure, moment: datetime) -> set[str]:
    def is_old(rows: pa.Table) -> Mask:
        return np.asarray(rows["last_timestamp"].to_numpy() < np.datetime64(moment))

    return set(erasure.count(TRIALS, Rows(conditions=(Condition(("last_timestamp",), is_old),))))


def _forget(erasure: Erasure, part: ForgottenPart, contents: dict[str, TrialContent]) -> None:
    """Drop a part of some files' rows, and record it, so that reading them again does not bring it back."""
    tables = tuple({table for content in contents.values() for table in content.tables})
    paths = [content.path for content in contents.values()]
    for table, rows in rows_of(erasure.transaction, part, set(contents), tables):
        of_those_files = is_in("path" if table == REJECTS else "file", paths)
        erasure.drop(table, rows, Rows(conditions=(of_those_files, *rows.conditions)))
    for owner, content in contents.items():
        erasure.inputs.add(content.path)
        if part == ForgottenPart():
            content = TrialContent(content.path, is_forgotten=True)
        else:
            content = replace(content, forgotten_parts=(*content.forgotten_parts, part))
        erasure.transaction.put(CONTENTS, owner, content)
