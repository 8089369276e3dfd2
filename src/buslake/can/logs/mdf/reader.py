"""Reading an MDF file: a logger's own by our record walk, and any other through asammdf."""

import re

import numpy as np

from buslake.can.frames import TIME, Frames, Recording, join
from buslake.can.logs.mdf.blocks import MdfBlock, MdfBlocks, UnsupportedError
from buslake.can.logs.mdf.layout import FRAME, KIND, layout_of
from buslake.can.logs.mdf.walk import Walk, walk
from buslake.errors import BadInputError

_PROPERTY = re.compile(r'<e name="(serial number|session|split)"[^<>]*>([^<]*)</e>')
_DOUBTFUL_BYTES = 256
_LENGTH_IS_STALE = 0x04


def read_mdf(data: bytes, zone: str) -> Recording:
    """Read an MDF file, or raise BadInputError if nothing can be read.

    `zone` applies to a start time that is flagged as local.
    """
    if len(data) < 128:
        raise BadInputError(f"the file is cut: its header ends after {len(data)} bytes")
    recording = Recording(
        whole_bytes=len(data), trusted_bytes=len(data), can_grow=data.startswith(b"UnFinMF ")
    )
    if data[8:9] == b"4":
        blocks = MdfBlocks(data)
        header = blocks.read(64, b"HD", 6)
        _read_header(blocks, header, zone, recording)
        if data.startswith(b"UnFinMF ") or data[16:19] == b"CE ":
            try:
                return _read_records(blocks, header, recording)
            except UnsupportedError:
                pass
    from buslake.can.logs.mdf.via_asammdf import read_via_asammdf

    return read_via_asammdf(data, recording, zone)


def _read_header(blocks: MdfBlocks, header: MdfBlock, zone: str, recording: Recording) -> None:
    written_ns, flags = blocks.fields(header, "<Q4xB")
    recording.set_start(written_ns, zone if flags & 1 else "")
    properties = {
        name: value.strip() for name, value in _PROPERTY.findall(blocks.text(header.links[5], 1 << 16))
    }
    recording.device = properties.get("serial number") or None
    counters = [properties.get(name, "") for name in ("session", "split")]
    if all(re.fullmatch(r"[0-9]{1,10}", counter) for counter in counters):
        recording.session, recording.split = map(int, counters)


def _read_records(blocks: MdfBlocks, header: MdfBlock, recording: Recording) -> Recording:
    data = blocks.data
    unfinalized = data.startswith(b"UnFinMF ") and bool(data[60] & _LENGTH_IS_STALE)
    data_groups = [block for _, block in blocks.chain(header.links[0], b"DG", 3)]
    last = max((group.links[2] for group in data_groups), default=0)
    parts: list[Frames] = []
    walks = []
    has_frame_group = False
    for group in data_groups:
        (id_bytes,) = blocks.fields(group, "<B")
        if id_bytes > 1:
            raise UnsupportedError
        layout = layout_of(blocks, group.links[1], id_bytes)
        if FRAME in layout.groups[:, KIND]:
            has_frame_group = True
            span = _content(blocks, group.links[2], b"DT", to_end=unfinalized and group.links[2] == last)
            walks.append((span, id_bytes, layout, _content(blocks, layout.signal_data, b"SD", to_end=False)))
    if not has_frame_group:
        raise UnsupportedError
    if sum(len(span) + len(payloads) for span, _, _, payloads in walks) > len(data):
        raise BadInputError("the header is damaged: its data blocks overlap")
    for span, id_bytes, layout, signal_data in walks:
        result = walk(np.frombuffer(data, np.uint8), span, id_bytes, layout, recording.start_ns, signal_data)
        parts.append(_check_ending(result, data, span, recording))
    recording.frames = join(parts)
    return recording


def _content(blocks: MdfBlocks, at: int, kind: bytes, to_end: bool) -> range:
    if not at:
        return range(0)
    block = blocks.read(at, whole=not to_end)
    if block.kind in (b"DL", b"HL", b"DZ", b"LD"):
        raise UnsupportedError
    if block.kind != kind:
        raise BadInputError(f"the header is damaged: no {kind.decode()} block at byte {at:,}")
    return range(block.start, len(blocks.data) if to_end else block.end)


def _check_ending(result: Walk, data: bytes, span: range, recording: Recording) -> Frames:
    """Record whether a walk ended cleanly, in a cut record or at damage, and return the frames to keep."""
    frames = result.frames
    harmless_orphans = (
        1 if span.stop == len(data) else 0
    )  # a cut file may end between a frame and its payload
    left = len(data[result.stop : span.stop].rstrip(b"\x00\xff" if not result.ran_out else b""))
    if span.stop == len(data):
        recording.whole_bytes = result.stop
        recording.trusted_bytes = (
            result.stop if result.ran_out else max(span.start, result.stop - _DOUBTFUL_BYTES)
        )
    if left and not result.ran_out:
        # There is no safe way back into the stream, since a payload can look like any record.
        recording.lost_bytes += span.stop - result.stop
        recording.damage = (
            f"damaged at byte {result.stop:,}: the {span.stop - result.stop:,} bytes from there on are "
            "lost; the frames before it were kept"
        )
        # Noise can pass for a record or two before it shows. Its times give it away.
        tail = frames.rows[-8:, TIME]
        jumps = np.flatnonzero(np.abs(np.diff(tail)) > 3600 * 10**6)
        if jumps.size:
            frames = frames._replace(rows=frames.rows[: jumps[0] + 1 - len(tail)])
    elif result.orphans > harmless_orphans:
        recording.damage = (
            f"damaged: the payloads of {result.orphans:,} frames are missing; the rest was kept"
        )
    elif left or result.orphans:
        recording.notices.append(
            f"its last record is cut ({left} bytes left over); every whole frame was kept"
        )
    return frames
