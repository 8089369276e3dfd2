"""Where the lake keeps trials, and what it records of them."""

import hashlib

import msgspec

from buslake.lake.log.records import safe_name, sources_of
from buslake.lake.log.snapshot import Section

KIND = "mqtt"
MESSAGES = "mqtt/messages"
TRIALS = "mqtt/trials"
TOPIC_FOLDERS = "mqtt/topics/"


class Content(msgspec.Struct, frozen=True):
    """One file's worth of lines. Its key, a digest of the unpacked bytes, owns their rows."""

    path: str
    tables: tuple[str, ...] = ()


class Layout(msgspec.Struct, frozen=True):
    """The columns of a typed file: the type of each key of `data` that has one, and maybe `extra`."""

    types: dict[str, str] = {}
    has_extra: bool = False


INPUTS = sources_of(KIND)
CONTENTS = Section("mqtt/contents", Content)
PASSED_OVER = Section("mqtt/passed-over", str)
"""The stamps of JSON files that lay among the trials but hold no messages, by path."""
TOPICS = Section("mqtt/topics", str)
"""The topic of each typed table, by folder, oldest first."""
LAYOUTS = Section("mqtt/layouts", Layout)
"""By schema digest."""


def table_stem(topic: str) -> str:
    return safe_name(topic).lower()


def topic_folder(topic: str) -> str:
    """It follows from the topic alone, so writers need not agree on who came first."""
    return f"{TOPIC_FOLDERS}{table_stem(topic)}-{hashlib.sha256(topic.encode()).hexdigest()[:12]}"
