"""Backlogs grown from real logs. Each copy keeps its model's header, frames and size."""

import io
import itertools
import re
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import can
import heatshrink2
import mdf_iter
import numpy as np
from asammdf import MDF

from buslake.can.logs.containers import unwrap
from tests.support import SHARED

SAMPLES = SHARED / "can"
J1939 = ["fleet/90B52C1C/00000016/00000001.MF4"]
OTHER_FIRMWARES = [
    "fleet/3BA199E2/00000014/00000001.MF4",
    "fleet/11111111/00000012/00000001.MF4",
    "fleet/7512BE4D/00000427/00000001.MF4",
]
FINALIZED = ["fleet/3BA199E2/00000164/00000001-60FE3F04.MF4", "fleet/3BA199E2/00000164/00000002-60FE415D.MF4"]
SHORT = [
    "fleet/2F6913DB/00001089/00000001-63BEF5CD.MF4",
    "fleet/2F6913DB/00001089/00000002-63BEFDF9.MF4",
    "obd2-29bit/29-bit-obd2.MF4",
    "obd2-29bit/29-bit-wwh-obd.MF4",
    "transport/j1939.MF4",
    "transport/nmea.MF4",
    "transport/uds.MF4",
    "transport/uds-nissan.MF4",
]
COMPRESSED = ["containers/00000005-643E503A.MFC"]
_DEVICES, _SPLITS = 4, 50
_START_AT = 136
_STEADY_BYTES = 3
"""A payload's first bytes get no noise, since OBD2 has its length and its multiplexors there."""

Bodies = Callable[[Path], Iterator[bytes]]
"""Makes endless logs from a model, which still have its counters and its start."""


def noisy(model: Path) -> Iterator[bytes]:
    """The log as its logger wrote it, with the lowest bit of one payload byte in 16 flipped."""
    data = unwrap(model.read_bytes(), lambda _: None)
    positions = _payload_positions(data)
    random = np.random.default_rng(1)
    while True:
        chosen = random.geometric(1 / 16, len(positions) // 8).cumsum() - 1
        copy = np.frombuffer(data, np.uint8).copy()
        copy[positions[chosen[chosen < len(positions)]]] ^= 1
        yield copy.tobytes()


def saved_by_asammdf(model: Path) -> Iterator[bytes]:
    """Sorted, transposed and deflated. Saving takes as long as the baseline, so four bodies take turns."""
    bodies = []
    for data in itertools.islice(noisy(model), 4):
        with tempfile.TemporaryDirectory() as folder, MDF(io.BytesIO(data), process_bus_logging=False) as mdf:
            saved = mdf.save(Path(folder, "a.mf4"), compression=2).read_bytes()
        bodies.append(saved[:16] + b"other   " + saved[24:])  # asammdf keeps the logger's name as the writer
    return itertools.cycle(bodies)


def logged_by_python_can(model: Path) -> Iterator[bytes]:
    """The frames as python-can logs them, with 64 bytes for each payload. That is slow, so there is one body."""
    frames = mdf_iter.MdfFile(io.BytesIO(next(noisy(model)))).get_data_frame()
    seconds = (frames.index - frames.index[0]).total_seconds()
    columns = (frames[name].tolist() for name in ("ID", "IDE", "BusChannel", "DataBytes"))
    with tempfile.TemporaryDirectory() as folder:
        with can.MF4Writer(Path(folder, "a.mf4")) as writer:
            for second, identifier, is_extended, bus, data in zip(seconds, *columns, strict=True):
                writer(
                    can.Message(writer._start_time + second, identifier, is_extended, channel=bus, data=data)
                )
        return itertools.repeat(Path(folder, "a.mf4").read_bytes())


def _payload_positions(data: bytes) -> np.ndarray:
    """Walk the records by the sizes that asammdf reads from the header."""
    sizes, inline, signal_data = {}, {}, []
    with MDF(io.BytesIO(data), process_bus_logging=False) as mdf:
        for group in mdf.groups:
            record = group.channel_group.record_id
            if not group.channel_group.flags & 1:
                sizes[record] = group.channel_group.samples_byte_nr
            for channel in group.channels:
                if channel.name.endswith(".DataBytes") and channel.channel_type != 1:
                    inline[record] = (channel.byte_offset, channel.bit_count // 8)
                elif channel.name.endswith(".DataBytes") and data.startswith(
                    b"##SD", channel.data_block_addr
                ):
                    signal_data.append(channel.data_block_addr)
    if data.startswith(b"UnFinMF"):
        id_bytes, spans = 1, [(data.index(b"##DT") + 24, len(data))]
    else:
        id_bytes, spans = 0, [(at + 24, at + struct.unpack_from("<Q", data, at + 8)[0]) for at in signal_data]
    positions: list[int] = []
    for at, end in spans:
        while at + 5 <= end:
            record = data[at] if id_bytes else None
            at += id_bytes
            # A record of no fixed size is a payload, with its length before it.
            first, length = (
                inline.get(record, (0, 0)) if record in sizes else (4, struct.unpack_from("<I", data, at)[0])
            )
            positions += range(at + first + _STEADY_BYTES, min(at + first + length, end))
            at += sizes.get(record, 4 + length)
        if at - end > 100:
            raise RuntimeError("the records of a model were misread")
    if not positions:
        raise RuntimeError("no payload was found in a model")
    return np.array(positions)


def _stamped(body: bytes, device: str, session: int, split: int, start_ns: int) -> bytearray:
    data = bytearray(body)
    struct.pack_into("<Q", data, _START_AT, start_ns)
    for name, value in (("serial number", device), ("session", session), ("split", split)):
        if found := re.search(f'<e name="{name}"[^>]*>([^<]{{8}})<'.encode(), body[:8192]):
            data[found.start(1) : found.end(1)] = f"{value:>8}".encode()
    return data


def _compress(path: Path, header: bytes) -> None:
    """Wrap a log in a container like the model's, which is of the version that has no checksum."""
    lookahead, window = struct.unpack_from(">II", header, 20)
    stream = heatshrink2.compress(
        path.read_bytes(), window_sz2=window.bit_length() - 1, lookahead_sz2=lookahead
    )
    path.with_suffix(".MFC").write_bytes(header[:16] + bytes.fromhex(path.parts[-3]) + header[20:28] + stream)
    path.unlink()


def grow(folder: Path, names: Sequence[str], megabytes: float, bodies: Bodies = noisy) -> Path:
    """Write a backlog with the fleet's DBCs. Each model has a few devices, and their logs are an hour apart.

    `megabytes` is its size outside any containers.
    """
    folder.mkdir(parents=True)
    for dbc in SAMPLES.glob("fleet/*.dbc"):
        shutil.copyfile(dbc, folder / dbc.name)
    models = [(SAMPLES / name, bodies(SAMPLES / name)) for name in names]
    written = number = 0
    with ProcessPoolExecutor() as pool:
        compressing = []
        while written < megabytes * 1e6:
            turn, index = divmod(number, _DEVICES * len(models))
            model, its_bodies = models[index % len(models)]
            device = f"BE4C{index:04X}"
            session, split = turn // _SPLITS + 1, turn % _SPLITS + 1
            path = folder / device / f"{session:08d}" / f"{split:08d}.MF4"
            path.parent.mkdir(parents=True, exist_ok=True)
            start_ns = (1_780_000_000 + 3600 * turn + index) * 10**9
            written += path.write_bytes(_stamped(next(its_bodies), device, session, split, start_ns))
            if model.suffix == ".MFC":
                compressing.append(pool.submit(_compress, path, model.read_bytes()[:28]))
            number += 1
        for job in compressing:
            job.result()
    return folder
