"""How far a replay has got. A retry is handed the same object, and goes on from there."""

from dataclasses import dataclass, field


@dataclass
class Standing:
    replay_id: str | None = None
    published: int = 0
    """Messages that the broker acknowledged, with none missing before them, skipped ones included."""
    export_headers: int = 0
    filtered: int = 0
    without_topic: int = 0
    without_time: int = 0
    rejected: int = 0
    problems: list[str] = field(default_factory=list)
    """The first of the rejected lines."""
    last_rejected_line: int = 0
    fraction: float = 0

    connections: int = 0
    resent: int = 0
    behind_s: float = 0
    """By how much stalls moved the schedule."""

    drop_counter: int | None = None
    """The broker's own count as last seen, if it has one."""
    dropped: int = 0
    drops_are_final: bool = False
    missed: int = 0
    """Acknowledged messages that our own subscriber did not get."""
    recorded: int = 0
