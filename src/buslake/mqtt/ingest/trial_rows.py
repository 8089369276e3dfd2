"""The row of `mqtt.trials` for one file."""

import re
from collections import Counter, defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from buslake.lake.parquet.types import arrow_schema
from buslake.mqtt import metadata_file
from buslake.mqtt.columns import HEADER_COLUMNS, NAME_COLUMNS, NO_ID, TRIAL_COLUMNS
from buslake.mqtt.ingest.message_rows import plain_json

_LABELS = {
    "trial": "trial",
    "team": "team",
    "member": "member",
    "condbtwn": "cond_between",
    "condwin": "cond_within",
    "vers": "file_version",
}
_LABEL = re.compile(rf"(?:^|_)({'|'.join(_LABELS)}|id)-", re.IGNORECASE)
_SUFFIX = re.compile(r"(\.(metadata|json|jsonl|ndjson))?(\.gz)?$", re.IGNORECASE)
_IDS = ("trial_id", "experiment_id", "replay_id")
_MILESTONE_COLUMNS = ["message_type", "sub_type", "topic", "header_timestamp", "data", *_IDS]


def name_fields(name: str) -> dict[str, object]:
    """Split a file name into its fields. It is cut at the labels, since values may contain _ and -."""
    prefix, *pieces = _LABEL.split(_SUFFIX.sub("", name, count=1))
    fields: dict[str, object] = dict.fromkeys(NAME_COLUMNS)
    for label, value in zip(pieces[::2], pieces[1::2], strict=True):
        if label.lower() in _LABELS and value.lower() != "na":
            fields[_LABELS[label.lower()]] = value
    if found := re.search(r"(Not)?HSRData", prefix, re.IGNORECASE):
        fields["hsr"] = not found[1]
    if found := re.search(r"TrialMessages|CompetencyTestMessages|MinecraftData", prefix, re.IGNORECASE):
        fields["kind"] = found[0]
    return fields


class TrialRowBuilder:
    """Builds a file's row of `mqtt.trials` from its rows of `mqtt.messages`, block by block."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.messages = 0
        self.recovered = 0
        self.rejected = 0
        self._topics: set[str | None] = set()
        self._ids: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._times: defaultdict[str, list[Any]] = defaultdict(list)
        self._header: metadata_file.Document = {}
        self._first_trial_data: metadata_file.Document = {}

    def add(self, rows: pa.Table) -> None:
        is_header = pc.and_(pc.equal(rows["message_type"], metadata_file.EXPORT), rows["topic"].is_null())
        is_header = is_header.fill_null(False)
        self.messages += rows.num_rows - (pc.sum(is_header).as_py() or 0)
        self.recovered += pc.sum(rows["recovered"]).as_py() or 0
        self._topics.update(rows["topic"].unique().to_pylist())
        for name in _IDS:
            for count in rows[name].value_counts().to_pylist():
                self._ids[name][count["values"]] += count["counts"]
        times = pc.coalesce(rows["header_timestamp"], rows["bus_timestamp"]).filter(pc.invert(is_header))
        self._times["all"] += filter(None, pc.min_max(times).as_py().values())
        # The 2020 dumps have no topics, so types tell the milestones apart.
        is_milestone = pc.is_in(rows["sub_type"], pa.array(["start", "stop", "Event:MissionState"]))
        for row in rows.select(_MILESTONE_COLUMNS).filter(pc.or_(is_header, is_milestone)).to_pylist():
            self._add_milestone(row)

    def row(self) -> dict[str, object]:
        name = self.path.rpartition("/")[2]
        row: dict[str, object] = {"file": self.path, "file_name": name, **name_fields(name)}
        for column in _IDS:
            usual = (value for value, _ in self._ids[column].most_common() if value not in NO_ID)
            stated = self._header.get(column)
            row[column] = stated if stated not in NO_ID else next(usual, None)
        header_data = metadata_file.parse((self._header.get("data") or "{}").encode())
        described = self._first_trial_data | _trial_in(header_data)
        for column, kind in HEADER_COLUMNS.items():
            value = described.get(column)
            if value is not None and kind == "VARCHAR[]":
                items = value if isinstance(value, list) else [value]
                row[column] = [_text(item) for item in items]
            else:
                row[column] = _text(value)
        times = self._times
        return row | {
            "first_timestamp": min(times["all"], default=None),
            "last_timestamp": max(times["all"], default=None),
            **{name: min(times[name], default=None) for name in ("trial_start", "mission_start")},
            **{name: max(times[name], default=None) for name in ("trial_stop", "mission_stop")},
            "exported_at": self._header.get("header_timestamp"),
            "messages": self.messages,
            "topics": len(self._topics - {None}),
            "recovered": self.recovered,
            "rejected": self.rejected,
            "export_header": self._header.get("data"),
        }

    def _add_milestone(self, row: dict[str, Any]) -> None:
        """Remember the export header, or the time at which the trial or its mission starts or stops."""
        data = metadata_file.parse((row["data"] or "{}").encode())
        data = data if isinstance(data, dict) else {}
        event = ""
        if row["message_type"] == metadata_file.EXPORT and row["topic"] is None:
            self._header = self._header or row
        elif row["sub_type"] == "Event:MissionState":
            event = f"mission_{data.get('mission_state')}".lower()
        elif "trial" in (row["topic"], row["message_type"]):
            event = f"trial_{row['sub_type']}"
            self._first_trial_data = self._first_trial_data or data
        if event and row["header_timestamp"]:
            self._times[event].append(row["header_timestamp"])


def as_table(rows: list[dict[str, object]]) -> pa.Table:
    as_text = arrow_schema(TRIAL_COLUMNS | {"export_header": "VARCHAR"})
    return pa.Table.from_pylist(rows, as_text).cast(arrow_schema(TRIAL_COLUMNS))


def _trial_in(header_data: object) -> metadata_file.Document:
    """Return the trial that an export header describes. The header of a replay lists it as a parent."""
    metadata = metadata_file.part(header_data, "metadata") if isinstance(header_data, dict) else {}
    parents = metadata.get("parents")
    if not isinstance(parents, list):
        parents = [parents]
    for holder in [metadata, *parents]:
        if isinstance(holder, dict) and (trial := metadata_file.part(holder, "trial")):
            return trial
        if isinstance(holder, dict) and "trial_number" in holder:
            return holder
    return {}


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else plain_json(value).decode()
