"""Backlogs grown from the real logs in the sample fleet. Each copy keeps its model's header, frames and size."""

import re
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from asammdf import MDF

from tests.support import SHARED

FLEET = SHARED / "can" / "fleet"
J1939 = ["90B52C1C/00000016/00000001.MF4"]
OTHER_FIRMWARES = [
    "3BA199E2/00000014/00000001.MF4",
    "11111111/00000012/00000001.MF4",
    "7512BE4D/00000427/00000001.MF4",
]
_DEVICES, _SPLITS = 4, 50
_START_AT = 136
_STEADY_BYTES = 3
"""A payload's first bytes get no noise, since OBD2 has its length and its multiplexors there."""


class Model:
    """An unfinalized log, and where the bytes of its payloads lie."""

    def __init__(self, path: Path) -> None:
        self.data = path.read_bytes()
        self._payload_bytes = _payload_positions(self.data, path)

    def copy(
        self, device: str, session: int, split: int, start_ns: int, random: np.random.Generator
    ) -> bytes:
        """The log under other counters and another start, with the lowest bit of one payload byte in 16 flipped."""
        data = bytearray(self.data)
        struct.pack_into("<Q", data, _START_AT, start_ns)
        for name, value in (("serial number", device), ("session", session), ("split", split)):
            found = re.search(f'<e name="{name}" ro="true">([^<]*)<'.encode(), self.data)
            data[found.start(1) : found.end(1)] = str(value).rjust(len(found[1])).encode()
        noisy = self._payload_bytes[random.random(len(self._payload_bytes)) < 1 / 16]
        np.frombuffer(data, np.uint8)[noisy] ^= 1
        return bytes(data)


def _payload_positions(data: bytes, path: Path) -> np.ndarray:
    """Walk the records by the sizes that asammdf reads from the header."""
    sizes, inline = {}, {}
    with MDF(path, process_bus_logging=False) as mdf:
        for group in mdf.groups:
            record = group.channel_group.record_id
            if not group.channel_group.flags & 1:
                sizes[record] = group.channel_group.samples_byte_nr
            for channel in group.channels:
                if channel.name.endswith(".DataBytes") and channel.channel_type != 1:
                    inline[record] = (channel.byte_offset, channel.bit_count // 8)
    positions: list[int] = []
    at = data.index(b"##DT") + 24
    while at + 5 <= len(data):
        record = data[at]
        # A record of no fixed size is a payload, with its length before it.
        first, length = (
            inline.get(record, (0, 0)) if record in sizes else (4, struct.unpack_from("<I", data, at + 1)[0])
        )
        positions += range(at + 1 + first + _STEADY_BYTES, min(at + 1 + first + length, len(data)))
        at += 1 + sizes.get(record, 4 + length)
    if not positions or at - len(data) > 100:
        raise RuntimeError(f"the records of {path} were misread")
    return np.array(positions)


def grow(folder: Path, names: Sequence[str], megabytes: float) -> Path:
    """Write a backlog with the fleet's DBCs. Each model has a few devices, and their logs are an hour apart."""
    folder.mkdir(parents=True)
    for dbc in FLEET.glob("*.dbc"):
        shutil.copyfile(dbc, folder / dbc.name)
    models = [Model(FLEET / name) for name in names]
    random = np.random.default_rng(1)
    written = number = 0
    while written < megabytes * 1e6:
        turn, index = divmod(number, _DEVICES * len(models))
        device = f"BE4C{index:04X}"
        session, split = turn // _SPLITS + 1, turn % _SPLITS + 1
        path = folder / device / f"{session:08d}" / f"{split:08d}.MF4"
        path.parent.mkdir(parents=True, exist_ok=True)
        start_ns = (1_780_000_000 + 3600 * turn) * 10**9
        written += path.write_bytes(
            models[index % len(models)].copy(device, session, split, start_ns, random)
        )
        number += 1
    return folder
