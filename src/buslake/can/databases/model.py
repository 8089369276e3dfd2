"""What a database defines, whatever its file format."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from buslake.can.columns import unique_columns

Transport = Literal["ISOTP", "NMEATP", "J1939"]
MAX_MULTIPLEX_DEPTH = 16
_PART_SEPARATOR = "#"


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
    """Given by the Database that holds the signal."""
    full_name: str = ""
    comment: str = ""
    labels: dict[int, str] = field(default_factory=dict)
    line: int = 0
    """Where its file defines it, if the format has lines."""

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
    def is_reachable(self) -> bool:
        """Whether a chain of usable multiplexors leads to it from a signal that is always present."""
        top = self
        for _ in range(MAX_MULTIPLEX_DEPTH):
            if top.selector is None or top.selector.bits > 64:
                break
            top = top.selector
        return not top.ranges

    @property
    def stays_integer(self) -> bool:
        """Whether its column holds integers, because a double would round its values."""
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
        """Whether a value out of range means "not available", as it does in J1939 and NMEA 2000."""
        return self.by_pgn or self.transport == "NMEATP"

    @cached_property
    def layout(self) -> str:
        """Describe everything that decides the rows of a frame, which comments, units and labels do not.

        Digests of this text are stored, so any change to its form makes every lake decode its logs again.
        """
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
    """The messages of one bus.

    Making one names its columns and leaves out signals with faulty multiplexing, so no reader has to.
    """

    file: str
    messages: list[Message]
    part: str = ""
    """Tells it from the other buses of its file, if there are several."""
    bus: str = ""
    """The bus that it applies to, such as CAN2. If empty, the file's name and `bus_type` decide."""
    bus_type: str = ""
    problems: list[tuple[int, str]] = field(default_factory=list)
    """What could not be used as written, each with its line or 0."""
    is_whole: bool = True
    """False if a message was lost to a line that could not be read."""

    def __post_init__(self) -> None:
        for message in self.messages:
            self._drop_unreachable_signals(message)
            self._name_columns(message)

    @property
    def name(self) -> str:
        """What the lake's records call it."""
        return f"{self.file}{_PART_SEPARATOR}{self.part}" if self.part else self.file

    @property
    def warnings(self) -> list[str]:
        """The problems as notices, in the order of their lines."""
        by_line = [f"{self.name} line {line}: {text}" for line, text in sorted(self.problems) if line]
        return by_line + [f"{self.name}: {text}" for line, text in self.problems if not line]

    def _drop_unreachable_signals(self, message: Message) -> None:
        for signal in list(message.signals):
            if not signal.is_reachable:
                message.signals.remove(signal)
                self.problems.append(
                    (signal.line, f"{signal.name} is left out: no single multiplexor leads to it")
                )

    def _name_columns(self, message: Message) -> None:
        names = [signal.name for signal in message.signals]
        columns = unique_columns(names, keep_free={name.lower() for name in names})
        for signal, column in zip(message.signals, columns, strict=True):
            signal.column = column
            if column != signal.name:
                self.problems.append(
                    (signal.line, f"the column of {signal.name} in {message.name} is {column}")
                )


def is_from_files(name: str, files: Collection[str]) -> bool:
    """Tell whether the database of this name comes from one of some files."""
    return name in files or name.rpartition(_PART_SEPARATOR)[0] in files
