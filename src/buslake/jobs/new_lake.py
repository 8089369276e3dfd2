"""Opening the lake of a job that may create it."""

import re

from buslake.can.logs.formats import log_suffixes
from buslake.errors import SettingsError
from buslake.lake.lake import Lake

_TRIAL_SUFFIXES = (".metadata", ".metadata.gz", ".jsonl", ".ndjson")


def lake_to_write(location: str) -> Lake:
    """Refuse to start a lake among input files, which is what swapping the two settings comes to.

    A folder that also has Parquet files may be another tool's lake, and is taken over. Logs in a top
    folder such as `_logs` do not count, since readers of the lake pass over such names.
    """
    lake = Lake.shared(location)
    if lake.log.head().number:
        return lake
    if "\n" in location:
        raise SettingsError(f"lake: {location!r} has more than one line; give one folder or URL")
    suffixes, example = (*log_suffixes(), *_TRIAL_SUFFIXES), None
    for entry in lake.store.walk(on_error=lambda *_: None):
        name = entry.key.lower()
        if name.endswith(".parquet"):
            return lake
        if name.endswith(suffixes) and "/." not in f"/{name}" and not re.match(r"_[^/]*/", name):
            example = example or entry.key
    if example and not lake.log.head().number:
        raise SettingsError(
            f"lake: {location!r} holds logs, such as {example!r}; give a new or empty folder for the lake"
        )
    return lake
