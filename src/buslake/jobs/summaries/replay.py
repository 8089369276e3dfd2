"""The summary of a replay."""

from collections.abc import Iterator
from dataclasses import dataclass

from buslake.jobs.summaries.base import Summary, counted, first_few
from buslake.mqtt.replay.playlist import NO_TOPIC
from buslake.mqtt.replay.progress import ReplayProgress


@dataclass
class ReplaySummary(ReplayProgress, Summary):
    skipped: int = 0
    seconds: float = 0
    listened: bool = False
    error: str = ""

    commits_the_rest = False

    @property
    def failed(self) -> bool:
        return bool(self.error or self.rejected or self.dropped or self.missed)

    def lines(self) -> list[str]:
        sent = counted(self.published - self.skipped, "message")
        under_id = f" as replay {self.replay_id}" if self.replay_id else ""
        lines = [f"Published {sent} in {self.seconds:.1f} s{under_id}"]
        if self.error:
            lines = [f"Stopped after {sent}: {self.error}", self.resume_hint()]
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

    def resume_hint(self) -> str:
        same_id = f" --replay-id {self.replay_id}" if self.replay_id else ""
        return f"To go on from there, run again with: --skip {self.published}{same_id}"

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
