"""A second connection, which hears what the publisher cannot: drops, deliveries and the rest of the bus."""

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
from buslake.mqtt import metadata_file as format
from buslake.mqtt.replay.connection import Broker, Link
from buslake.mqtt.replay.playlist import Message
from buslake.mqtt.replay.progress import Standing

_DROPPED = "$SYS/broker/publish/messages/dropped"
_UPTIME = "$SYS/broker/uptime"

logger = logging.getLogger("buslake")


class Listener:
    """It always watches the count of drops. With `hears_all` it also subscribes to the whole bus."""

    def __init__(self, standing: Standing, hears_all: bool) -> None:
        self._standing, self.hears_all = standing, hears_all
        self._expected: Counter[int] = Counter()
        self.link: Link | None = None
        self.recording: TextIO | None = None
        self.awaited = 0
        """Published messages that have not come back."""
        self.heard_at = self.counted_at = 0.0
        """When one last came back, and when the broker last renewed its counters."""

    def connect(self, broker: Broker) -> None:
        """Return once the subscriptions hold, so that the first message is not missed."""
        granted: list[ReasonCode] = []
        self.link = link = Link(broker)
        link.client.on_message = self._on_message
        link.client.on_subscribe = lambda _client, _data, _id, codes, _properties: granted.extend(codes)
        link.client.subscribe([(topic, 0) for topic in [_DROPPED, _UPTIME, *["#"] * self.hears_all]])
        link.ask_for_echo()  # the retained count comes before it
        link.wait_for(lambda: bool(granted) and link.in_step)
        if self.hears_all and granted[-1].is_failure:
            raise SettingsError(
                f"{broker} does not let this user subscribe to #, which output and verify need"
            )

    def disconnect(self) -> None:
        if self.link:
            self.link.close()
            self.link = None

    def expect(self, message: Message) -> None:
        if self.hears_all:
            self._expected[hash((message.topic, message.payload))] += 1
            self.awaited += 1

    def tick_off(self, topic: str, payload: bytes) -> None:
        key = hash((topic, payload))
        if count := self._expected.pop(key, 0):
            if count > 1:
                self._expected[key] = count - 1
            self.awaited -= 1
            self.heard_at = time.monotonic()

    def _on_message(self, client: Client, data: Any, message: MQTTMessage) -> None:
        topic, payload = message.topic, bytes(message.payload)
        if topic == _UPTIME:
            self.counted_at = time.monotonic()
        elif topic == _DROPPED:
            with suppress(ValueError):
                self._note_drops(int(payload))
        elif not topic.startswith("$"):
            if not message.retain:
                self.tick_off(topic, payload)
            if self.recording:
                self._record(self.recording, topic, payload)

    def _note_drops(self, count: int) -> None:
        standing = self._standing
        before = count if standing.drop_counter is None else standing.drop_counter
        rise = count - before if count >= before else count  # a restarted broker counts from nought
        if rise and not standing.dropped:
            logger.warning("the broker is dropping messages for a subscriber that is too slow")
        standing.dropped += rise
        standing.drop_counter = count

    def _record(self, recording: TextIO, topic: str, payload: bytes) -> None:
        document = None
        with suppress(BadInputError):
            document = format.parse(payload)
        if not isinstance(document, dict):
            document = {"message": payload.decode(errors="backslashreplace")}
        now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        try:
            recording.write(json.dumps(document | {"topic": topic, "@timestamp": now}) + "\n")
        except OSError as error:  # it must not pass for a lost connection
            raise BuslakeError(f"{recording.name}: the recording cannot be written: {error}") from error
        self._standing.recorded += 1
