"""The messages of a replay: which lines, in what order, with what payload, and when."""

import json
import logging
import math
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import islice
from typing import BinaryIO, NamedTuple

from paho.mqtt.client import topic_matches_sub

from buslake.errors import BadInputError, BuslakeError
from buslake.mqtt import metadata_file as format
from buslake.mqtt.metadata_file import Document, part
from buslake.mqtt.replay.pacing import Timeline
from buslake.mqtt.replay.progress import Standing
from buslake.mqtt.settings import ReplaySettings, offset_seconds

NO_TOPIC = "topic-not-available"

_ADDED_BY_EXPORT = ("topic", "message", "@version", "host")
_KEPT_PROBLEMS = 1000
_KNOWN_TOPICS = 256
_CLOCK_SAMPLE = 1000
_MAX_TOPIC_BYTES, _MAX_TOPIC_SLASHES = 65_535, 200
_NONCHARACTERS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
# Mosquitto hangs up on any of these, which would cost the whole replay.
_FORBIDDEN = re.compile(f"[+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]")
_encode = json.JSONEncoder(check_circular=False).encode

logger = logging.getLogger("buslake")


class Message(NamedTuple):
    line: int
    topic: str
    payload: bytes
    due_s: float


class _Line(NamedTuple):
    number: int
    time_us: int | None
    text: bytes
    document: Document


def payload_of(document: Document, replay_id: str | None) -> bytes:
    """What elkless_replayer publishes for a line, byte for byte. It changes `document`."""
    if (text := format.wrapped_text(document)) is not None:  # a payload that was no JSON object
        return text.encode(errors="replace")
    for key in _ADDED_BY_EXPORT:
        document.pop(key, None)
    if replay_id and isinstance(msg := document.get("msg"), dict):
        msg["replay_parent_id"] = msg.get("replay_id")
        msg["replay_id"] = replay_id
        parent_type = msg.get("replay_parent_type")
        if parent_type in (None, "TRIAL"):
            msg["replay_parent_type"] = "REPLAY" if parent_type else "TRIAL"
    return _encode(document).encode()


class Playlist:
    """Reads a file as it is played, so memory does not grow with it. It counts into `standing`."""

    def __init__(self, file: BinaryIO, settings: ReplaySettings, standing: Standing) -> None:
        self._file, self._settings, self._standing = file, settings, standing
        self._size = file.seek(0, os.SEEK_END)
        with format.unpacked(file) as stream:
            if format.first_document(stream) is None:
                raise BadInputError("the file is empty")
        self._time_of = self._choose_clock()
        self._topic_passes = lru_cache(_KNOWN_TOPICS)(self._passes_topic_filters)

    def __iter__(self) -> Iterator[Message]:
        """The messages from the first that the broker has not acknowledged."""
        settings, standing = self._settings, self._standing
        standing.export_headers = standing.filtered = standing.without_topic = standing.without_time = 0
        timeline = Timeline(settings.speed or 1, math.inf if settings.max_gap is None else settings.max_gap)
        lines = self._sorted(self._lines()) if settings.sort else self._lines()
        if settings.start or settings.end:
            lines = self._between(lines)
        paced = settings.paced
        for number, time_us, _, document in islice(filter(self._wanted, lines), standing.published, None):
            topic = document.get("topic", NO_TOPIC)
            due_s = timeline.due_s(time_us) if paced else 0.0
            yield Message(number, topic, payload_of(document, standing.replay_id), due_s)

    def _choose_clock(self) -> Callable[[Document], int | None] | None:
        """One clock for the whole file: the two can lie days apart, so a mix would pace nonsense."""
        settings = self._settings
        if not (settings.paced or settings.sort or settings.start or settings.end):
            return None
        if not settings.sort:
            with format.unpacked(self._file) as stream:
                for _, text in islice(format.lines(stream), _CLOCK_SAMPLE):
                    with suppress(BadInputError):
                        if format.parse_time(format.read_line(text).get("@timestamp")) is not None:
                            return lambda document: format.parse_time(document.get("@timestamp"))
        return lambda document: format.parse_time(part(document, "header").get("timestamp"))

    def _lines(self) -> Iterator[_Line]:
        """A line without a time takes that of the line before it, and so stays behind that line."""
        time_us = None
        with format.unpacked(self._file) as stream:
            for number, text in format.lines(stream):
                if not number & 63 and not self._settings.sort:
                    self._standing.fraction = self._file.tell() / self._size
                try:
                    document = format.read_line(text)
                except BadInputError as error:
                    self._reject(number, str(error))
                    continue
                if format.is_export_header(document):
                    self._standing.export_headers += 1
                elif problem := _topic_problem(document.get("topic", NO_TOPIC)):
                    if self._passes_filters(document):
                        self._reject(number, f"the topic cannot be published: it {problem}")
                    else:
                        self._standing.filtered += 1
                else:
                    if self._time_of:
                        own_us = self._time_of(document)
                        self._standing.without_time += own_us is None
                        time_us = time_us if own_us is None else own_us
                    yield _Line(number, time_us, text, document)
        if time_us is None and (self._settings.start or self._settings.end):
            raise BadInputError("no line has an ISO 8601 time, so start and end select nothing")

    def _sorted(self, lines: Iterator[_Line]) -> Iterator[_Line]:
        with _scratch_database() as scratch:
            scratch.execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, time INTEGER, text BLOB)")
            total = scratch.executemany("INSERT INTO lines VALUES (?, ?, ?)", (x[:3] for x in lines)).rowcount
            scratch.execute("CREATE INDEX by_time ON lines (time)")
            ordered = scratch.execute("SELECT * FROM lines ORDER BY time, number")
            for done, (number, time_us, text) in enumerate(ordered):
                self._standing.fraction = done / total
                yield _Line(number, time_us, text, format.read_line(text))

    def _between(self, lines: Iterator[_Line]) -> Iterator[_Line]:
        first, last = math.inf if self._settings.start else -math.inf, math.inf
        timed = False
        for line in lines:
            if not timed and line.time_us is not None:
                timed = True
                first = _bound(self._settings.start, line.time_us, -math.inf)
                last = _bound(self._settings.end, line.time_us, math.inf)
            if first <= (-math.inf if line.time_us is None else line.time_us) <= last:
                yield line
            else:
                self._standing.filtered += 1

    def _wanted(self, line: _Line) -> bool:
        if not self._passes_filters(line.document):
            self._standing.filtered += 1
            return False
        self._standing.without_topic += "topic" not in line.document
        return True

    def _passes_filters(self, document: Document) -> bool:
        settings, topic = self._settings, document.get("topic")
        if settings.include_sources or settings.exclude_sources:
            listed = part(document, "msg").get("source") in (
                settings.include_sources or settings.exclude_sources
            )
            if listed != bool(settings.include_sources):
                return False
        return self._topic_passes(topic if isinstance(topic, str) else NO_TOPIC)

    def _passes_topic_filters(self, topic: str) -> bool:
        included, excluded = self._settings.include_topics, self._settings.exclude_topics
        return _matches(topic, included) if included else not _matches(topic, excluded)

    def _reject(self, number: int, reason: str) -> None:
        standing = self._standing
        if number > standing.last_rejected_line:  # a retry reads the earlier lines again
            standing.last_rejected_line = number
            standing.rejected += 1
            logger.warning("line %d: %s", number, reason)
            if len(standing.problems) < _KEPT_PROBLEMS:
                standing.problems.append(f"line {number}: {reason}")


@contextmanager
def _scratch_database() -> Iterator[sqlite3.Connection]:
    """A temporary database, which sorts on disk what memory should not hold."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise BuslakeError(f"sorting needs room for the whole trial in TMPDIR: {error}") from error


def _bound(text: str | None, origin_us: int, default: float) -> float:
    if text is None:
        return default
    seconds = offset_seconds(text)
    return (format.parse_time(text) or 0) if seconds is None else origin_us + round(seconds * 1e6)


def _matches(topic: str, filters: Sequence[str]) -> bool:
    return any(topic_matches_sub(pattern, topic) for pattern in filters)


def _topic_problem(topic: object) -> str:
    return _name_problem(topic) if isinstance(topic, str) and topic else "is null, empty or not text"


@lru_cache(_KNOWN_TOPICS)
def _name_problem(topic: str) -> str:
    if found := _FORBIDDEN.search(topic):
        return f"contains {found[0]!a}"
    if topic.startswith("$"):
        return "starts with $, which brokers keep for themselves"
    if len(topic.encode()) > _MAX_TOPIC_BYTES or topic.count("/") > _MAX_TOPIC_SLASHES:
        return f"has over {_MAX_TOPIC_BYTES:,} bytes or {_MAX_TOPIC_SLASHES} slashes"
    return ""
