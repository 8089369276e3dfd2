"""A trial onto an MQTT broker: select it from the lake if need be, then publish it."""

import contextvars
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, cast
from uuid import uuid4

from buslake.errors import BadInputError, BuslakeError, SettingsError
from buslake.jobs.runner import Runner
from buslake.jobs.summary import Summary, counted, first_few
from buslake.mqtt.replay.connection import Broker
from buslake.mqtt.replay.playlist import NO_TOPIC, Playlist
from buslake.mqtt.replay.progress import Standing
from buslake.mqtt.replay.publisher import Publisher
from buslake.mqtt.settings import ReplaySettings
from buslake.storage import open_parent

PASSWORD_ENV = "MQTT_PASSWORD"
_PROGRESS_EVERY_S = 0.5
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

logger = logging.getLogger("buslake")


@dataclass
class ReplaySummary(Standing, Summary):
    skipped: int = 0
    seconds: float = 0
    listened: bool = False
    error: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.error or self.rejected or self.dropped or self.missed)

    def lines(self) -> list[str]:
        sent = counted(self.published - self.skipped, "message")
        under_id = f" as replay {self.replay_id}" if self.replay_id else ""
        lines = [f"Published {sent} in {self.seconds:.1f} s{under_id}"]
        if self.error:
            lines = [f"Stopped after {sent}: {self.error}", self.how_to_go_on()]
        faults = [
            (self.dropped, f"the broker dropped {counted(self.dropped, 'message')} for a slow subscriber"),
            (self.missed, f"{counted(self.missed, 'message')} did not reach our own subscriber"),
            (self.rejected, f"{counted(self.rejected, 'line')} set aside"),
        ]
        lines[0] += "".join(f"; {text}" for number, text in faults if number) + "."
        lines += first_few(self.problems)
        if self.dropped:
            lines.append("Replay more slowly (--rate, --speed), or raise the broker's max_queued_messages.")
        if self.missed:
            lines.append("A broker loses what it holds when it restarts, and discards what its ACL forbids.")
        return lines + list(self._notices())

    def how_to_go_on(self) -> str:
        same_id = f" --replay-id {self.replay_id}" if self.replay_id else ""
        return f"To go on from there, add: --skip {self.published}{same_id}"

    def _notices(self) -> Iterator[str]:
        left_out = [
            (self.export_headers, counted(self.export_headers, "export header")),
            (self.filtered, f"{counted(self.filtered, 'message')} by the filters"),
            (self.skipped, f"the first {counted(self.skipped, 'message')}"),
        ]
        if texts := [text for number, text in left_out if number]:
            yield f"Left out: {', '.join(texts)}."
        if self.without_topic:
            yield f"{counted(self.without_topic, 'message')} had no topic and went to {NO_TOPIC}."
        if self.without_time:
            yield f"{counted(self.without_time, 'line')} had no ISO 8601 time and went with the one before."
        if self.connections > 1:
            yield (
                f"Reconnected {counted(self.connections - 1, 'time')} and sent "
                f"{counted(self.resent, 'message')} again. Subscribers may have those twice, and may lack "
                "any that the broker held when it went away or took while they were disconnected."
            )
        if self.behind_s:
            yield f"Stalls put the schedule back by {self.behind_s:.1f} s."
        if self.listened and not self.error:
            yield f"Our own subscriber received {self.published - self.skipped - self.missed:,} of them."
        if self.recorded:
            yield f"Recorded {counted(self.recorded, 'message')}."
        if self.connections and self.drop_counter is None:
            yield "The broker shows no count of dropped messages, so a slow subscriber may have lost some."
        elif self.connections and not self.drops_are_final and not self.dropped:
            yield "The broker counts drops only every few seconds; --verify waits for its last count."


def select_lines(settings: ReplaySettings, target: Path) -> int:
    """Write the lines that a replay takes from the lake to a file, so that a retry finds the same ones."""
    from buslake.jobs.export import export  # a replay from a file is spared DuckDB

    assert settings.lake
    if count := export(settings.lake, target, settings.trial, settings.where):
        return count
    raise SettingsError("no message of the lake meets the condition")


def publish_trial(location: str, settings: ReplaySettings, password: str | None, standing: Standing) -> int:
    """Publish a file's messages, from the first that the broker has not acknowledged."""
    store, key = open_parent(location)
    with ExitStack() as stack:
        try:
            playlist = Playlist(stack.enter_context(store.open(key)), settings, standing)
        except (FileNotFoundError, IsADirectoryError):
            raise SettingsError(
                f"{location}: no such file; to replay from a lake give trial or where"
            ) from None
        except BadInputError as error:
            raise BadInputError(f"{settings.input}: {error}") from None
        resuming = bool(standing.published or standing.connections)
        publisher = stack.enter_context(closing(Publisher(Broker(settings, password), settings, standing)))
        publisher.connect()
        if settings.output:
            mode = "a" if resuming else "w"
            recording = stack.enter_context(open(settings.output, mode, buffering=1, encoding="ascii"))
            publisher.listener.recording = cast(TextIO, recording)
        try:
            publisher.play(playlist)
        except BadInputError:
            publisher.play([])  # see the readable part acknowledged
            raise
        publisher.linger()
    return standing.published


def run(settings: ReplaySettings, runner: Runner, password: str | None = None) -> ReplaySummary:
    """`password` is for a caller that has read `settings.password_block`."""
    password = _password(settings) if password is None else password
    if password and settings.username and not settings.uses_tls and settings.host not in _LOOPBACK:
        logger.warning("the password goes to %s unencrypted; use tls if the broker offers it", settings.host)
    _check_output(settings)
    summary = ReplaySummary(
        replay_id=None if settings.keep_ids else str(settings.replay_id or uuid4()),
        published=settings.skip,
        skipped=settings.skip,
        listened=bool(settings.verify or settings.output),
    )
    with tempfile.TemporaryDirectory(prefix="buslake-") as folder:
        location = _rereadable(settings, runner, Path(folder, "selection.metadata"))
        started = time.monotonic()
        try:
            with _showing_progress(runner, summary):
                runner.call(publish_trial, location, settings, password, summary)
        except (BuslakeError, OSError) as error:
            if not summary.connections:
                raise
            summary.error = str(error)
        except BaseException:  # above all Ctrl-C, or a cancelled flow run
            logger.warning("Stopped after %d messages. %s", summary.published, summary.how_to_go_on())
            raise
    summary.seconds = round(time.monotonic() - started, 3)
    return summary


def _rereadable(settings: ReplaySettings, runner: Runner, scratch: Path) -> str:
    """The lines to replay, in a file that a retry can read again."""
    if not settings.input:
        runner.call(select_lines, settings, scratch)
    elif Path(settings.input).is_fifo():
        with open(settings.input, "rb") as pipe, scratch.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
    else:
        return settings.input
    return str(scratch)


def _password(settings: ReplaySettings) -> str | None:
    if settings.password_block:
        raise SettingsError("password_block is read by the Prefect flow; add --prefect, or use password_env")
    if settings.password_env and settings.password_env not in os.environ:
        raise SettingsError("the environment variable that password_env names is not set")
    return os.environ.get(settings.password_env or PASSWORD_ENV)


def _check_output(settings: ReplaySettings) -> None:
    if not settings.output:
        return
    output = Path(settings.output)
    if "://" in settings.output or output.is_dir() or not output.parent.is_dir():
        raise SettingsError(f"{output}: output must be a file in a local folder that exists")
    with suppress(FileNotFoundError):
        if settings.input and output.samefile(os.path.expanduser(settings.input)):
            raise SettingsError(f"{output}: the recording would overwrite the file being replayed")


@contextmanager
def _showing_progress(runner: Runner, standing: Standing) -> Iterator[None]:
    """From a thread of its own, since a call to Prefect's API would make the next message late."""
    over = threading.Event()

    def show(fraction: float) -> None:
        runner.progress(fraction, 1, counted(standing.published, "message"))

    def keep_showing() -> None:
        while not over.wait(_PROGRESS_EVERY_S):
            show(min(standing.fraction, 0.99))

    thread = threading.Thread(target=contextvars.copy_context().run, args=[keep_showing], daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    show(1)
