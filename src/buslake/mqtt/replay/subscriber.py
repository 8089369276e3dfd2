"""A replay's own subscriber, which learns what a publisher is not told: what was dropped or delivered."""

import json
import logging
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TextIO

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from buslake.errors import BadInputError, BuslakeError, SettingsError
from buslake.mqtt import metadata_file
from buslake.mqtt.replay.connection import Broker, Connection
from buslake.mqtt.replay.playlist import OutgoingMessage
from buslake.mqtt.replay.progress import ReplayProgress

_DROPPED = "$SYS/broker/publish/messages/dropped"
_UPTIME = "$SYS/broker/uptime"

logger = logging.getLogger("buslake")


class ReplaySubscriber:
    """Watches the broker's count of dropped messages, on a connection of its own.

    With `all_topics` it also subscribes to the whole bus, to check that each published message comes back
    and to record the bus.
    """

    def __init__(self, progress: ReplayProgress, all_topics: bool) -> None:
        self.all_topics = all_topics
        self._progress = progress
        self._expected: Counter[int] = Counter()
        self.connection: Connection | None = None
        self.recording: TextIO | None = None
        self.outstanding = 0
        """Published messages that have not come back."""
        self.received_at = 0.0
        """When a published message last came back."""
        self.counters_renewed_at = 0.0
        """When the broker last renewed its counters."""

    def connect(self, broker: Broker) -> None:
        """Connect and subscribe. It waits for the broker's answer, so that the first message is not missed."""
        granted: list[ReasonCode] = []
        topics = [_DROPPED, _UPTIME]
        if self.all_topics:
            topics.append("#")
        connection = Connection(broker)
        self.connection = connection
        connection.client.on_message = self._on_message
        connection.client.on_subscribe = lambda _client, _data, _id, codes, _properties: granted.extend(codes)
        connection.client.subscribe([(topic, 0) for topic in topics])
        connection.request_confirmation()  # the retained count of drops arrives before the answer
        connection.wait_for(lambda: bool(granted) and connection.confirmed)
        if self.all_topics and granted[-1].is_failure:
            raise SettingsError(
                f"{broker} does not let this user subscribe to #, which output and verify need"
            )

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None

    def expect(self, message: OutgoingMessage) -> None:
        """Note that a message is being published, and should come back."""
        if self.all_topics:
            self._expected[hash((message.topic, message.payload))] += 1
            self.outstanding += 1

    def stop_expecting(self, topic: str, payload: bytes) -> None:
        """Take one such message off the outstanding ones, if it is among them."""
        key = hash((topic, payload))
        if count := self._expected.pop(key, 0):
            if count > 1:
                self._expected[key] = count - 1
            self.outstanding -= 1
            self.received_at = time.monotonic()

    def _on_message(self, client: Client, data: Any, message: MQTTMessage) -> None:
        topic = message.topic
        payload = bytes(message.payload)
        if topic == _UPTIME:
            self.counters_renewed_at = time.monotonic()
        elif topic == _DROPPED:
            with suppress(ValueError):
                self._note_drops(int(payload))
        elif not topic.startswith("$"):
            if not message.retain:
                self.stop_expecting(topic, payload)
            if self.recording:
                self._record(self.recording, topic, payload)

    def _note_drops(self, count: int) -> None:
        progress = self._progress
        before = count if progress.drop_counter is None else progress.drop_counter
        rise = count - before if count >= before else count  # a restarted broker counts from nought
        if rise and not progress.dropped:
            logger.warning("the broker is dropping messages for a subscriber that is too slow")
        progress.dropped += rise
        progress.drop_counter = count

    def _record(self, recording: TextIO, topic: str, payload: bytes) -> None:
        document = None
        with suppress(BadInputError):
            document = metadata_file.parse(payload)
        if not isinstance(document, dict):
            document = {"message": payload.decode(errors="backslashreplace")}
        now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        try:
            recording.write(json.dumps(document | {"topic": topic, "@timestamp": now}) + "\n")
        except OSError as error:  # the publisher would take an OSError for a lost connection
            raise BuslakeError(f"{recording.name}: the recording cannot be written: {error}") from error
        self._progress.recorded += 1
