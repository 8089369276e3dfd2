"""What a DBC file defines."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Transport = Literal["ISOTP", "NMEATP", "J1939"]


@dataclass(eq=False)
class Signal:
    name: str
    start: int
    bits: int
    big_endian: bool
    signed: bool
    factor: float
    offset: float
    minimum: float
    maximum: float
    unit: str = ""
    is_float: bool = False
    selector: "Signal | None" = None
    """The multiplexor whose raw value must lie in one of `ranges` for this signal to be present."""
    ranges: tuple[tuple[int, int], ...] = ()
    ignored: bool = False
    column: str = ""
    full_name: str = ""
    comment: str = ""
    labels: dict[int, str] = field(default_factory=dict)

    @property
    def first_bit(self) -> int:
        """Where the signal begins when the payload is read as one number in the signal's byte order."""
        return self.start ^ 7 if self.big_endian else self.start

    @property
    def bytes_needed(self) -> int:
        return (self.first_bit + self.bits + 7) // 8

    @property
    def has_range(self) -> bool:
        return self.minimum <= self.maximum and (self.minimum, self.maximum) != (0, 0)

    @property
    def stays_integer(self) -> bool:
        """A double would round it."""
        return self.bits > 53 and not self.is_float and (self.factor, self.offset) == (1, 0)


@dataclass(eq=False)
class Message:
    identifier: int
    name: str
    length: int
    signals: list[Signal] = field(default_factory=list)
    by_pgn: bool = False
    transport: Transport | None = None
    ignored: bool = False
    full_name: str = ""

    @property
    def marks_absence_by_range(self) -> bool:
        """J1939 and NMEA 2000 send "not available" as a value above the signal's range."""
        return self.by_pgn or self.transport == "NMEATP"

    @cached_property
    def layout(self) -> str:
        """Everything that decides the rows of a frame. Comments, units and labels do not."""
        signals = [
            (
                (s.column, s.start, s.bits, s.big_endian, s.signed, s.is_float, s.ignored),
                (s.factor, s.offset, s.minimum, s.maximum, s.selector and s.selector.column, s.ranges),
            )
            for s in self.signals
        ]
        return repr((self.by_pgn, self.transport, self.ignored, signals))


@dataclass(eq=False)
class Database:
    name: str
    messages: list[Message]
    bus_type: str
    warnings: list[str]
    is_whole: bool
    """False if a message was lost to a line that could not be read."""
