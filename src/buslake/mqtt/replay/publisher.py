"""Publishing until the broker has acknowledged every message."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

from paho.mqtt.client import MQTTMessageInfo

from buslake.errors import TransientError
from buslake.mqtt.replay.connection import Broker, Link, readable
from buslake.mqtt.replay.pacing import Pacer
from buslake.mqtt.replay.playlist import Message
from buslake.mqtt.replay.progress import Standing
from buslake.mqtt.replay.subscriber import Listener
from buslake.mqtt.settings import ReplaySettings

_WINDOWS = {0: 400, 1: 200, 2: 20}
"""Unacknowledged messages by QoS. Far below 65,535, so a message id is never still in use when it recurs.

Past its own limit, 20 by default, Mosquitto acknowledges QoS 2 messages and then discards them.
"""
_WINDOW_BYTES = 4 << 20
_LISTENER_LAG = 400
"""How far we run ahead of our own subscriber. Mosquitto queues 1,000 messages for it."""
_SILENCE_S = 10.0
_QUIET_S = 3.0
_REJOIN_S = 2.0
_COUNTER_S = 65.0
_LONG_GAP_S = 60.0
_TICK_S = 0.2

logger = logging.getLogger("buslake")


class Publisher:
    """Everything happens on the calling thread, which serves both connections whenever it has to wait."""

    def __init__(self, broker: Broker, settings: ReplaySettings, standing: Standing) -> None:
        self._broker, self._settings, self._standing = broker, settings, standing
        self.listener = Listener(standing, hears_all=bool(settings.output or settings.verify))
        self._unacknowledged: deque[tuple[Message, MQTTMessageInfo]] = deque()
        self._bytes = self._echo_covers = 0
        self._window = _WINDOWS[2 if settings.paced else settings.qos]  # a stalled broker gets no backlog
        self._lag = _LISTENER_LAG
        self._failing_since: float | None = None
        self._link: Link | None = None

    def connect(self) -> None:
        try:
            self._open()
        except OSError as error:
            raise TransientError(f"cannot connect to {self._broker}: {error}") from None

    def close(self) -> None:
        """Leave. What was not acknowledged is for the next attempt, so it does not count as missed."""
        self._disconnect()
        for message, _ in self._unacknowledged:
            self.listener.tick_off(message.topic, message.payload)
        self._standing.missed += self.listener.awaited
        self._standing.resent += len(self._unacknowledged)

    def play(self, messages: Iterable[Message]) -> None:
        settings, clock = self._settings, time.monotonic
        pacer = Pacer(settings.paced, settings.rate) if settings.paced or settings.rate else None
        for count, message in enumerate(messages, 1):
            if pacer:
                self._idle_until(pacer.deadline(message.due_s, clock()), message)
            while not self._has_room():
                self._serve(_TICK_S)
            self.listener.expect(message)
            self._publish(message)
            if pacer:
                self._standing.behind_s += pacer.sent(message.due_s, clock())
            if pacer or not count % max(self._window // 2, 1):  # the broker works while we read on
                self._serve(0)
        self._serve_until(lambda: not self._unacknowledged)

    def linger(self) -> None:
        """Let the listener hear the end of it."""
        listener, ended = self.listener, time.monotonic()
        self._serve_until(
            lambda: not listener.awaited or time.monotonic() - max(ended, listener.heard_at) > _QUIET_S
        )
        self._idle_until(ended + self._settings.wait)
        self._catch_up_listener()
        if self._settings.verify and self._standing.drop_counter is not None:
            # The count is sent only when it changes, but in the same round as the uptime, which always does.
            asked = time.monotonic()
            self._serve_until(lambda: listener.counted_at > asked or time.monotonic() - asked > _COUNTER_S)
            self._catch_up_listener()
            self._standing.drops_are_final = listener.counted_at > asked

    def _has_room(self) -> bool:
        listener = self.listener
        if len(self._unacknowledged) >= self._window or self._bytes > _WINDOW_BYTES:
            return False
        if listener.awaited < self._lag:
            return True
        if self._link and time.monotonic() - max(listener.heard_at, self._link.wire.active_at) > _QUIET_S:
            self._lag = 2 * listener.awaited  # those will never come, and must not hold up the rest
        return False

    def _publish(self, message: Message) -> None:
        assert self._link
        info = self._link.client.publish(message.topic, message.payload, self._settings.qos)
        self._unacknowledged.append((message, info))
        self._bytes += len(message.payload)

    def _idle_until(self, deadline: float, message: Message | None = None) -> None:
        if message and (gap_s := deadline - time.monotonic()) > _LONG_GAP_S:
            logger.warning("line %d is due in %.0f s; max_gap shortens such waits", message.line, gap_s)
        while (left_s := deadline - time.monotonic()) > 0:
            self._serve(min(left_s, _TICK_S))

    def _catch_up_listener(self) -> None:
        if link := self.listener.link:
            link.ask_for_echo()
            deadline = time.monotonic() + _SILENCE_S
            self._serve_until(
                lambda: link.in_step or link is not self.listener.link or time.monotonic() > deadline
            )

    def _serve_until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._serve(_TICK_S)

    def _serve(self, timeout_s: float) -> None:
        try:
            self._exchange(timeout_s)
        except OSError as error:
            self._reconnect(error)

    def _exchange(self, timeout_s: float) -> None:
        link, waiting = self._link, self._unacknowledged
        assert link
        if not self._settings.qos and waiting and link.in_step:  # QoS 0 has no acknowledgement of its own
            self._echo_covers = len(waiting)
            link.ask_for_echo()
        links = [link, self.listener.link] if self.listener.link else [link]
        for each in links:
            each.wire.flush()
        ready = readable(links, timeout_s)
        try:
            for each in ready:
                each.read()
        finally:
            self._count_acknowledged(link)
        link.wire.flush()
        if link not in ready and waiting and time.monotonic() - link.wire.active_at > _SILENCE_S:
            raise TimeoutError(f"the broker was silent for {_SILENCE_S:g} s")
        for each in links:
            each.keep_alive()

    def _count_acknowledged(self, link: Link) -> None:
        waiting, qos = self._unacknowledged, self._settings.qos
        while waiting and (waiting[0][1].is_published() if qos else link.in_step and self._echo_covers):
            self._bytes -= len(waiting.popleft()[0].payload)
            self._echo_covers -= not qos
            self._standing.published += 1
            self._failing_since = None

    def _open(self) -> None:
        if self._settings.qos == 2:
            self._window = min(self._window, self._broker.receive_maximum() or self._window)
        self._link = Link(self._broker)
        try:
            self.listener.connect(self._broker)
        except OSError:
            if self.listener.hears_all:
                raise
            self.listener.disconnect()  # some brokers hang up on a subscription to $SYS
        self._standing.connections += 1
        if self._standing.connections > 1:
            time.sleep(_REJOIN_S)  # after a restart the subscribers have to come back too

    def _disconnect(self) -> None:
        self.listener.disconnect()
        if self._link:
            self._link.close()
            self._link = None

    def _reconnect(self, error: OSError) -> None:
        """The time allowed runs until the next acknowledgement, as a broker may keep hanging up."""
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            logger.warning("lost %s after %d messages: %s", self._broker, self._standing.published, error)
        while True:
            self._disconnect()
            if time.monotonic() - self._failing_since >= self._settings.reconnect_for:
                stuck = self._unacknowledged[0][0] if self._unacknowledged else None
                at = f" at line {stuck.line} ({len(stuck.payload):,} bytes)" if stuck else ""
                raise TransientError(f"lost the connection to {self._broker}{at}: {error}")
            time.sleep(_TICK_S)
            try:
                self._open()
                break
            except OSError as latest:
                error = latest
        again = [message for message, _ in self._unacknowledged]
        self._unacknowledged.clear()
        self._bytes = self._echo_covers = 0
        self._standing.resent += len(again)
        for message in again:
            self._publish(message)
        if not again:
            self._failing_since = None
