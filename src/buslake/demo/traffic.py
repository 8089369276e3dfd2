"""Made-up bus traffic with the DBC that describes it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buslake.demo.mf4 import Traffic

J1939 = 'BA_DEF_ "ProtocolType" STRING ;\nBA_DEF_DEF_ "ProtocolType" "";\nBA_ "ProtocolType" "J1939";\n'


class Field(NamedTuple):
    """An unsigned little-endian signal."""

    name: str
    start: int
    bits: int
    factor: float = 1
    offset: float = 0
    unit: str = ""
    maximum: float = 0


class Periodic(NamedTuple):
    name: str
    identifier: int
    period_us: int
    fields: Sequence[Field]
    bus: int = 1

    def times(self, start_us: int, end_us: int, random: np.random.Generator) -> NDArray[np.int64]:
        """Its send times, with the jitter and the 50 microsecond clock of a real logger."""
        ticks = np.arange(-(-start_us // self.period_us), -(-end_us // self.period_us)) * self.period_us
        return ticks + random.integers(0, 8, len(ticks)) * 50

    def encode(self, count: int, values: Iterable[ArrayLike]) -> NDArray[np.uint64]:
        """Payloads from a physical value, or an array of them, for each field."""
        words = np.zeros(count, np.uint64)
        for field, value in zip(self.fields, values, strict=True):
            raw = np.rint((np.asarray(value) - field.offset) / field.factor).clip(0, 2**field.bits - 1)
            words |= raw.astype(np.uint64) << np.uint64(field.start)
        return words

    def frames(self, times: NDArray[np.int64], words: NDArray[np.uint64]) -> Traffic:
        bus, identifier, length = (np.full(len(times), value) for value in (self.bus, self.identifier, 8))
        return Traffic(times, bus, identifier, length, words.astype("<u8").view(np.uint8).reshape(-1, 8))


def interleave(parts: Sequence[Traffic]) -> Traffic:
    whole = Traffic(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))
    return whole.take(np.argsort(whole.elapsed_us, kind="stable"))


def dbc_text(messages: Iterable[Periodic], attributes: str = "") -> str:
    lines = ['VERSION ""', "", "NS_ :", "", "BS_:", "", "BU_: Node"]
    for message in messages:
        lines += ["", f"BO_ {message.identifier} {message.name}: 8 Node"]
        lines += [
            f" SG_ {f.name} : {f.start}|{f.bits}@1+ ({f.factor},{f.offset}) "
            f'[{f.offset if f.maximum else 0}|{f.maximum}] "{f.unit}" Node'
            for f in message.fields
        ]
    return "\n".join([*lines, "", attributes])
