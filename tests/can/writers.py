"""Finalized bus logs in the forms that MDF 4 allows, written block by block."""

import random
import struct
import zlib
from typing import NamedTuple

import numpy as np

from tests.can.builders import EXTENDED

START_NS = 1_714_564_800 * 10**9
_rng = random.Random(0)
FRAMES = [
    (
        1_234_567 * n - 2_000_500,
        _rng.choice([256, EXTENDED | 256, EXTENDED | 0x1FFFFFFF]),
        _rng.randbytes(size),
    )
    for n, size in enumerate([0, 1, 8, 12, 3, 64, 8, 20, 7] * 3)
]
"""Nanoseconds since the start, identifier and payload."""


class Form(NamedTuple):
    payloads: str = "fixed"
    """In the record, as `fixed` or `MLSD`; in `SD` blocks; or in a `group`, after each frame or `late`."""
    packing: str = "plain"
    """`plain`, `deflated` or `transposed`."""
    block_bytes: int = 0
    """Cut the data into blocks of this size, three to a list."""
    id_bytes: int = 0
    bus: int = 2
    """It is a virtual channel, unless it is above 255."""
    identifier: int | None = None
    """A virtual channel's value, in place of each frame's own."""
    invalidation_bytes: int = 0


FORMS = {
    "one plain block": Form(),
    "as CANoe": Form("MLSD", "transposed", 1000),
    "records that straddle plain blocks": Form(block_bytes=100),
    "records longer than their blocks": Form(packing="deflated", block_bytes=50),
    "payloads in a plain block": Form("SD"),
    "payloads in compressed lists": Form("SD", "transposed", 150),
    "unsorted": Form("group", id_bytes=1),
    "unsorted with late payloads": Form("late", "deflated", 300, id_bytes=2),
    "unsorted with wide record ids": Form("SD", "deflated", id_bytes=4),
    "a wide bus number": Form(bus=300, invalidation_bytes=1),
    "sorted by identifier": Form(identifier=0x123),
}


class File(bytearray):
    def block(self, kind, links, data=b""):
        at = len(self)
        self += struct.pack(
            f"<2s2s4xQQ{len(links)}Q", b"##", kind, 24 + 8 * len(links) + len(data), len(links), *links
        )
        self += data + bytes(-len(data) % 8)
        return at

    def text(self, text):
        return self.block(b"TX", [], text.encode().ljust(len(text) // 8 * 8 + 8, b"\0"))

    def linear(self, offset, factor):
        return self.block(b"CC", [0] * 4, struct.pack("<BxHHH16x2d", 1, 0, 0, 2, offset, factor))

    def labels(self, *texts):
        links = [0, 0, 0, 0, *map(self.text, texts), 0]
        count = len(texts)
        return self.block(
            b"CC", links, struct.pack(f"<BxHHH16x{count}d", 7, 0, count + 1, count, *range(count))
        )

    def channel(self, following, name, kind, data_type, bit, bits, child=0, conversion=0, data=0):
        links = [following, child, self.text(name), 0, conversion, data, 0, 0]
        return self.block(
            b"CN", links, struct.pack("<4BII60x", kind, kind == 2, data_type, bit % 8, bit // 8, bits)
        )

    def group(self, following, channels, record_id, count, flags, size, invalidation=0):
        fields = struct.pack("<QQHH4xII", record_id, count, flags, ord("."), size, invalidation)
        return self.block(b"CG", [following, channels, 0, 0, 0, 0], fields)

    def packed(self, kind, data, packing, columns):
        if packing == "plain":
            return self.block(kind, [], data)
        is_transposed, size = packing == "transposed", len(data)
        if is_transposed:
            whole = size - size % columns
            data = np.frombuffer(data[:whole], np.uint8).reshape(-1, columns).T.tobytes() + data[whole:]
        data = zlib.compress(data)
        fields = struct.pack("<2sBxIQQ", kind, is_transposed, columns * is_transposed, size, len(data))
        return self.block(b"DZ", [], fields + data)

    def stream(self, kind, data, form, columns):
        if not (step := form.block_bytes):
            return self.packed(kind, data, form.packing, columns)
        blocks = {
            at: self.packed(kind, data[at : at + step], form.packing, columns)
            for at in range(0, len(data), step)
        }
        first = 0
        for start in reversed(range(0, len(blocks), 3)):
            offsets = list(blocks)[start : start + 3]
            fields = struct.pack(f"<4xI{len(offsets)}Q", len(offsets), *offsets)
            first = self.block(b"DL", [first, *map(blocks.get, offsets)], fields)
        if form.packing == "plain":
            return first
        return self.block(b"HL", [first], struct.pack("<HB5x", 0, form.packing == "transposed"))


def bus_log(frames, form):
    """A record is the identifier, the length, the bus, the payload or its offset, and last the time."""
    file = File(b"MDF     4.10    other   " + struct.pack("<4xH34x", 410))
    header = file.block(b"HD", [0] * 6, struct.pack("<Q4xB19x", START_NS, 2))
    is_inline = form.payloads in ("fixed", "MLSD")
    width = 64 if is_inline else 8
    size = 7 + width + 8
    frame_id, payload_id, text_id, note_id = (n.to_bytes(8, "little")[: form.id_bytes] for n in range(1, 5))
    records = values = late = b""
    for time, identifier, payload in frames:
        held = payload.ljust(64, b"\xaa") if is_inline else struct.pack("<Q", len(values))
        records += frame_id + struct.pack("<IBH", identifier, len(payload), form.bus) + held
        records += struct.pack("<q", time) + bytes(form.invalidation_bytes)
        value = struct.pack("<I", len(payload)) + payload
        values += value
        records += (payload_id + value) * (form.payloads == "group")
        late += (payload_id + value) * (form.payloads == "late")
    groups = link = 0
    if form.id_bytes:  # a signal lies among the frames, whose text is longer than any payload
        records += note_id + bytes(16) + text_id + struct.pack("<I", 100) + b"x" * 100 + late
        groups = file.group(0, 0, 3, 1, 1, 100)
        note = file.channel(file.channel(0, "t", 2, 4, 64, 64), "Note", 1, 7, 0, 64, data=groups)
        groups = file.group(groups, note, 4, 1, 0, 16)
    if form.payloads in ("group", "late"):
        groups = link = file.group(groups, 0, 2, len(frames), 1, len(values) - 4 * len(frames))
    elif form.payloads == "SD":
        link = file.stream(b"SD", values, form, 5)
    length = file.channel(0, "CAN_DataFrame.DataLength", 0, 0, 32, 8)
    kind = {"fixed": 0, "MLSD": 5}.get(form.payloads, 1)
    member = file.channel(
        length, "CAN_DataFrame.DataBytes", kind, 10, 56, 8 * width, data=length if kind == 5 else link
    )
    for name, constant, bit, bits in (
        ("BusChannel", form.bus if form.bus < 256 else None, 40, 16),
        ("ID", form.identifier, 0, 32),
    ):
        if constant is None:
            member = file.channel(member, f"CAN_DataFrame.{name}", 0, 0, bit, bits)
        else:
            member = file.channel(
                member, f"CAN_DataFrame.{name}", 6, 0, 0, 0, conversion=file.linear(constant, 0)
            )
    member = file.channel(member, "CAN_DataFrame.IDE", 0, 0, 31, 1, conversion=file.labels("Std", "Ext"))
    time = file.channel(0, "t", 2, 2, 8 * (size - 8), 64, conversion=file.linear(0, 1e-9))
    channels = file.channel(time, "CAN_DataFrame", 0, 10, 0, 8 * (size - 8), child=member)
    groups = file.group(groups, channels, 1, len(frames), 6, size, form.invalidation_bytes)
    data = file.stream(b"DT", records, form, size)
    struct.pack_into(
        "<Q",
        file,
        header + 24,
        file.block(b"DG", [0, groups, data, 0], bytes([form.id_bytes]).ljust(8, b"\0")),
    )
    return bytes(file)
