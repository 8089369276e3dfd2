"""MDF files read through asammdf: signals that are already decoded, and frames in a form that our walk lacks."""

import io
import logging
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from asammdf import MDF
from asammdf.blocks import mdf_v4
from numpy.typing import NDArray

from buslake.can.columns import unique_columns
from buslake.can.frames import (
    Frames,
    Recording,
    frames_from_columns,
    join,
)
from buslake.can.identifiers import EXTENDED, ID_MASK, LIN
from buslake.can.logs.mdf.layout import (
    DEFAULT_BUS,
    DLC_BYTES,
    FRAME_CHANNELS,
    LABELS,
    NO_BUS,
    OTHER_BUS_EVENT,
    SIGNALS_NOT_READ,
)
from buslake.can.logs.mdf.streams import MAX_RECORD_BYTES
from buslake.can.logs.mdf.walk import MAX_ELAPSED_NS
from buslake.can.records import LISTS
from buslake.errors import BadInputError
from buslake.kernels import Integers
from buslake.lake.log.records import safe_name

_OVERHANG_BYTES = 8
_VIRTUAL = (3, 6)
_MEMBERS = ("ID", "IDE", "BusChannel", "DataLength", "DLC", "ReceivedDataByteCount", "DataBytes")

logging.getLogger("asammdf").disabled = True  # what it cannot read is reported once, as a reject
vars(mdf_v4)["print"] = lambda *_, **__: None  # it also dumps a bad channel to stdout, where our results go


def read_via_asammdf(data: bytes, recording: Recording, zone: str) -> Recording:
    """Fill in a recording whose MDF 4 header, if it has one, was already read."""
    try:
        with MDF(io.BytesIO(data), use_display_names=False, process_bus_logging=False) as mdf:
            _read(mdf, recording, zone)
    except BadInputError:
        raise
    except Exception as error:  # asammdf has no error type of its own for a bad file
        raise BadInputError(f"the MDF file is cut, damaged or of an unknown kind: {error!r:.200}") from None
    return recording


def _read(mdf: Any, recording: Recording, zone: str) -> None:
    record_bytes = sum(
        group.channel_group.cycles_nr * group.channel_group.samples_byte_nr for group in mdf.groups
    )
    if record_bytes > MAX_RECORD_BYTES:
        raise BadInputError(f"its records take more than the limit of {MAX_RECORD_BYTES >> 30} GiB")
    if mdf.version < "4":
        _read_version_3_start(mdf.header, recording, zone)
    frame_groups, signal_groups = _classify_groups(mdf)
    if frame_groups:
        _read_frames(mdf, frame_groups, recording)
        if signal_groups:
            recording.notices.append(SIGNALS_NOT_READ.format(len(signal_groups)))
    else:
        _read_tables(mdf, signal_groups, recording)


def _read_version_3_start(header: Any, recording: Recording, zone: str) -> None:
    if getattr(header, "abs_time", 0):
        recording.set_start(header.abs_time, "")
    else:  # only a wall clock, which asammdf would read in the host's zone
        wall = datetime.strptime(f"{header.date.decode()} {header.time.decode()} Z", "%d:%m:%Y %H:%M:%S %z")
        recording.set_start(int(wall.timestamp()) * 10**9, zone)


def _classify_groups(mdf: Any) -> tuple[dict[int, str], list[int]]:
    """Find the groups of frames, each with the name of its frame channel, and the groups that have signals."""
    frame_groups = {}
    signal_groups = []
    for index, group in enumerate(mdf.groups):
        names = {channel.name for channel in group.channels}
        if parent := next((name for name in FRAME_CHANNELS if f"{name}.ID" in names), None):
            frame_groups[index] = parent
        elif group.channel_group.cycles_nr and not any(map(OTHER_BUS_EVENT.match, names)):
            signal_groups.append(index)
    return frame_groups, signal_groups


def _read_frames(mdf: Any, groups: dict[int, str], recording: Recording) -> None:
    parts = []
    for index, parent in groups.items():
        group = mdf.groups[index]
        if not group.channel_group.cycles_nr:
            continue
        positions = {channel.name: position for position, channel in enumerate(group.channels)}
        members = {
            name: positions[f"{parent}.{name}"] for name in _MEMBERS if f"{parent}.{name}" in positions
        }
        if "DataLength" in members:  # asammdf unpacks the group anew for each channel, so ask for few
            members.pop("DLC", None)
        parts.append(_frames(mdf, index, members, FRAME_CHANNELS[parent], recording))
    recording.frames = join(parts)


def _read_tables(mdf: Any, groups: list[int], recording: Recording) -> None:
    for index in groups:
        name = safe_name(getattr(mdf.groups[index].channel_group, "acq_name", "") or f"Group{index}")
        while name.lower() in (LISTS, *map(str.lower, recording.tables)):
            name = f"{name}_{index}"
        if (table := _signals(mdf, index, recording)) is not None:
            recording.tables[name] = table
    if not recording.tables:
        raise BadInputError("it holds neither CAN or LIN frames nor signals over time")


def _check_places(group: Any, channels: list[int]) -> None:
    """asammdf pads a channel that overhangs its record a little, but one far outside it can crash the process."""
    end = 8 * (group.channel_group.samples_byte_nr + _OVERHANG_BYTES)
    for channel in (group.channels[index] for index in channels):
        if channel.channel_type not in _VIRTUAL and 8 * channel.byte_offset + channel.bit_count > end:
            raise BadInputError("the header is damaged: a channel lies outside its record")


def _select(mdf: Any, group: int, channels: list[int]) -> list[Any]:
    if mdf.version >= "4":
        _check_places(mdf.groups[group], [mdf.masters_db.get(group, channels[0]), *channels])
    signals: list[Any] = mdf.select(
        [(None, group, channel) for channel in channels], raw=True, copy_master=False
    )
    for signal in signals:
        conversion = signal.conversion
        if conversion and conversion.conversion_type in LABELS and mdf.version >= "4":
            # A labelled value is scaled like any other, as it is with a DBC.
            parts = conversion.referenced_blocks
            if not any(hasattr(part, "convert") for name, part in parts.items() if name != "default_addr"):
                conversion = parts.get("default_addr")
        if hasattr(conversion, "convert"):
            signal.samples = conversion.convert(signal.samples, ignore_value2text_conversions=True)
    if len(signals[0].timestamps) < mdf.groups[group].channel_group.cycles_nr:
        raise BadInputError(f"the file is cut or damaged: channel group {group} lacks some of its records")
    return signals


def _microseconds(seconds: NDArray[np.float64], start_ns: int) -> Integers:
    if not (np.abs(seconds) < MAX_ELAPSED_NS / 1e9).all():
        raise BadInputError("the file is damaged: it holds impossible times")
    return (np.rint(seconds * 1e9).astype(np.int64) + (start_ns + 500)) // 1000


def _frames(mdf: Any, group: int, members: dict[str, int], bus_type: int, recording: Recording) -> Frames:
    signals = dict(zip(members, _select(mdf, group, list(members.values())), strict=True))
    count = len(signals["ID"].timestamps)

    def member(name: str, default: int) -> Integers:
        return signals[name].samples.astype(np.int64) if name in signals else np.full(count, default)

    payloads = signals["DataBytes"].samples
    if payloads.dtype.kind in "ui" and payloads.ndim == 1:  # a narrow byte array arrives as a number
        payloads = payloads.astype(payloads.dtype.newbyteorder("<"))
    payloads = np.ascontiguousarray(payloads).view(np.uint8).reshape(count, -1)
    if "BusChannel" not in signals:
        recording.notices.append(NO_BUS)
    identifiers = member("ID", 0) & (EXTENDED | ID_MASK)
    identifiers[member("IDE", 0) != 0] |= EXTENDED
    coded_lengths = np.take(DLC_BYTES, member("DLC", 15), mode="clip")
    lengths = member("DataLength", 0) if "DataLength" in signals else coded_lengths
    return frames_from_columns(
        times_us=_microseconds(signals["ID"].timestamps, recording.start_ns),
        buses=(member("BusChannel", DEFAULT_BUS) & (LIN - 1)) | bus_type,
        identifiers=identifiers,
        lengths=np.minimum(lengths, member("ReceivedDataByteCount", 64)),
        payloads=payloads,
    )


def _signals(mdf: Any, group: int, recording: Recording) -> pa.Table | None:
    master = mdf.masters_db.get(group)
    channels = mdf.groups[group].channels
    others = [index for index in range(len(channels)) if index != master]
    if master is None or not others or getattr(channels[master], "sync_type", 1) != 1:
        recording.notices.append(f"channel group {group} has no signals over time, and was not read")
        return None
    signals = _select(mdf, group, others)
    columns = {"t": pa.array(_microseconds(signals[0].timestamps, recording.start_ns), pa.timestamp("us"))}
    names, arrays = [], []
    for signal in signals:
        samples = signal.samples
        if samples.dtype.names and len(samples.dtype.names) == 1:
            samples = samples[samples.dtype.names[0]]
        if samples.dtype.kind not in "buifSU":
            recording.notices.append(f"channel {signal.name} is a structure; only its members were read")
            continue
        invalid = None if signal.invalidation_bits is None else np.asarray(signal.invalidation_bits, bool)
        names.append(signal.name)
        arrays.append(_column(samples, invalid, signal.encoding))
    columns.update(zip(unique_columns(names), arrays, strict=True))
    return pa.table(columns).sort_by("t")


def _column(samples: NDArray[Any], invalid: NDArray[np.bool_] | None, encoding: str | None) -> pa.Array:
    if samples.dtype.kind == "S":
        samples = np.char.decode(samples, encoding or "utf-8", "replace")
    elif samples.dtype.kind in "ui" and samples.dtype.itemsize == 8:
        samples = samples.astype(samples.dtype.newbyteorder("="))
    elif samples.dtype.kind != "U":
        samples = samples.astype(np.float64)
    if samples.ndim == 1:
        return pa.array(samples, mask=invalid)
    offsets = np.arange(len(samples) + 1, dtype=np.int32) * samples[0].size
    return pa.ListArray.from_arrays(
        offsets, samples.ravel(), mask=None if invalid is None else pa.array(invalid)
    )
