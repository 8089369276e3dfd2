"""How far a replay has got."""

from dataclasses import dataclass, field


@dataclass
class ReplayProgress:
    """The counts of a replay. A retry is given the same object, and goes on from there.

    Only the publishing thread writes it. The field names are keys of `--json`.
    """

    replay_id: str | None = None
    published: int = 0
    """How many messages from the start are done: skipped, or acknowledged with no gap before them."""
    export_headers: int = 0
    filtered: int = 0
    without_topic: int = 0
    without_time: int = 0
    rejected: int = 0
    problems: list[str] = field(default_factory=list)
    """The number and the reason of each rejected line, up to a limit."""
    last_rejected_line: int = 0
    fraction: float = 0
    """How much of the input has been read, from 0 to 1."""

    connections: int = 0
    resent: int = 0
    behind_s: float = 0
    """By how much stalls moved the schedule."""

    drop_counter: int | None = None
    """The broker's own count as last seen, if it has one."""
    dropped: int = 0
    drops_are_final: bool = False
    """Whether the broker renewed its count after our last message."""
    missed: int = 0
    """Acknowledged messages that our own subscriber did not get."""
    recorded: int = 0
