"""Opening the lake of a job that may create it."""

import re

from buslake.can.logs.formats import log_suffixes
from buslake.errors import SettingsError
from buslake.lake.lake import Lake

_TRIAL_SUFFIXES = (".metadata", ".metadata.gz", ".jsonl", ".ndjson")
_MISTYPED = {
    r"\n": "has more than one line; give one folder or URL",
    r"^['\"“]": "starts with a quotation mark; give the path without quotes",
    r"(?i)^(s3|gs|az)(:(?!//)|//)": "is not quite a URL; write it like s3://bucket/lake",
}


def lake_to_write(location: str) -> Lake:
    """Refuse to start a lake under a mistyped name, or among input files, as when two settings are swapped.

    A folder that also has tables in the vendor's layout is that tool's lake, and is taken over. Logs in a
    top folder such as `_logs` do not count, since readers of the lake pass over such names.
    """
    lake = Lake.shared(location)
    if lake.log.head().number:
        return lake
    from buslake.can.vendor.adoption import is_adoptable  # only a new lake has to load it

    for pattern, problem in _MISTYPED.items():
        if re.search(pattern, location):
            raise SettingsError(f"lake: {location!r} {problem}")
    suffixes, example = (*log_suffixes(), *_TRIAL_SUFFIXES), None
    for entry in lake.store.walk(on_error=lambda *_: None):
        name = entry.key.lower()
        if name.endswith(".parquet") and is_adoptable(lake.store, entry):
            return lake
        if name.endswith(suffixes) and "/." not in f"/{name}" and not re.match(r"_[^/]*/", name):
            example = example or entry.key
    if example and not lake.log.head().number:
        raise SettingsError(
            f"lake: {location!r} holds logs, such as {example!r}; give a new or empty folder for the lake"
        )
    return lake
