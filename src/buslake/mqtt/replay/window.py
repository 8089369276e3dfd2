"""The messages that have been sent and not yet acknowledged."""

from collections import deque

from paho.mqtt.client import MQTTMessageInfo

from buslake.mqtt.replay.connection import Connection
from buslake.mqtt.replay.playlist import OutgoingMessage

_MAX_MESSAGES = {0: 400, 1: 200, 2: 20}
"""The window's size by QoS. All are far below 65,535, so a message id is free again before it recurs.

At QoS 2 Mosquitto takes 20 by default. It acknowledges any more, and then discards them.
"""
_MAX_PACED_MESSAGES = 20
"""A paced replay keeps few in flight, so that a broker that has stalled does not get a burst afterwards."""
_MAX_BYTES = 4 << 20


class SendWindow:
    """Sends messages, and keeps each until the broker has acknowledged it and all before it.

    QoS 0 has no acknowledgements. There the window asks the broker for a confirmation, which
    stands for every message that was sent before the request.
    """

    def __init__(self, qos: int, paced: bool) -> None:
        self.size = _MAX_PACED_MESSAGES if paced else _MAX_MESSAGES[qos]
        self._qos = qos
        self._in_flight: deque[tuple[OutgoingMessage, MQTTMessageInfo]] = deque()
        self._bytes = 0
        self._sent_before_request = 0
        """At QoS 0, how many of the oldest messages the requested confirmation stands for."""

    def is_empty(self) -> bool:
        return not self._in_flight

    def is_full(self) -> bool:
        return len(self._in_flight) >= self.size or self._bytes > _MAX_BYTES

    def oldest(self) -> OutgoingMessage | None:
        return self._in_flight[0][0] if self._in_flight else None

    def send(self, connection: Connection, message: OutgoingMessage) -> None:
        delivery = connection.client.publish(message.topic, message.payload, self._qos)
        self._in_flight.append((message, delivery))
        self._bytes += len(message.payload)

    def request_confirmation_if_needed(self, connection: Connection) -> None:
        """At QoS 0, ask the broker to confirm the messages in flight, unless a request is still open."""
        if self._qos == 0 and self._in_flight and connection.confirmed:
            self._sent_before_request = len(self._in_flight)
            connection.request_confirmation()

    def remove_acknowledged(self, connection: Connection) -> int:
        """Remove the oldest messages, up to the first that is unacknowledged, and return how many."""
        count = 0
        if self._qos > 0:
            for _, delivery in self._in_flight:
                if not delivery.is_published():
                    break
                count += 1
        elif connection.confirmed:
            count = self._sent_before_request
            self._sent_before_request = 0
        for _ in range(count):
            message, _delivery = self._in_flight.popleft()
            self._bytes -= len(message.payload)
        return count

    def remove_all(self) -> list[OutgoingMessage]:
        """Empty the window when its connection is gone, and return the messages that must be sent again."""
        messages = [message for message, _ in self._in_flight]
        self._in_flight.clear()
        self._bytes = 0
        self._sent_before_request = 0
        return messages
