"""A table for each channel group of signals that were decoded before they were logged."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from asammdf.blocks.utils import extract_xml_comment
from msgspec.structs import replace
from numpy.typing import NDArray

from buslake.can.columns import Channel, Group, as_metadata, unique_columns
from buslake.can.frames import Recording
from buslake.can.logs.mdf.blocks import MdfBlocks
from buslake.can.logs.mdf.conversions import Physical, labels_of, physical, unit_of
from buslake.can.logs.mdf.samples import FIRST, Records, Step, UnreadableError, as_lists
from buslake.can.logs.mdf.walk import MAX_ELAPSED_NS
from buslake.errors import BadInputError
from buslake.kernels import Integers

_MAX_ELEMENT_COLUMNS = 4096
_MAX_NESTING = 16
_DYNAMIC_SIZE, _INVERSE_LAYOUT = 0x01, 0x40
_REMOTE_MASTER = 0x08
_HAS_LIMITS = 0x10
_NO_SOURCE = "Channel inserted by Python Script"  # what asammdf writes in MDF 3

_Elements = dict[str, Step]
"""The elements of an array, by their indices as in `[1][2]`, the last index running fastest."""
_SCALAR: _Elements = {"": FIRST}


class _Found(NamedTuple):
    name: str
    channel: Any
    elements: _Elements
    problem: str = ""
    members: tuple[Any, ...] = ()
    """In MDF 3 an array's elements are channels of their own."""
    structures: tuple[Any, ...] = ()
    """Those that it is a member of. It is invalid where one of them is."""


def read_tables(mdf: Any, data: bytes, groups: list[int], recording: Recording) -> None:
    """Add the tables of these groups to a recording. A channel that cannot be read is named in a notice."""
    by_master: defaultdict[int, list[int]] = defaultdict(list)
    for index in groups:  # in column storage, several groups share the time channel of one
        header = mdf.groups[index].channel_group
        is_remote = mdf.version >= "4.20" and header.flags & _REMOTE_MASTER
        by_master[header.cg_master_index if is_remote else index].append(index)
    tables = {index: _table(mdf, data, index, parts, recording) for index, parts in by_master.items()}
    alike: defaultdict[tuple[Group, frozenset[str]], list[int]] = defaultdict(list)
    for index, table in tables.items():
        if table is not None:
            alike[_group(mdf.groups[index]), frozenset(table.column_names)].append(index)
    for (group, _), indices in alike.items():
        details = [_details(mdf.groups[index]) for index in indices]
        for index, detail in zip(indices, details, strict=True):
            source = f"{group.source} {detail}".strip() if len(set(details)) > 1 else group.source
            table = tables[index]
            assert table is not None
            key = group.name if group.name and group.name not in recording.tables else f"{group.name}#{index}"
            recording.tables[key] = table.replace_schema_metadata(as_metadata(Group(group.name, source)))


def microseconds(seconds: NDArray[np.float64], start_ns: int) -> Integers:
    if not (np.abs(seconds) < MAX_ELAPSED_NS / 1e9).all():
        raise BadInputError("the file is damaged: it holds impossible times")
    return (np.rint(seconds * 1e9).astype(np.int64) + (start_ns + 500)) // 1000


def _group(group: Any) -> Group:
    header = group.channel_group
    sources = {_source(channel.source) for channel in group.channels} - {""}
    source = _source(getattr(header, "acq_source", None)) or (sources.pop() if len(sources) == 1 else "")
    return Group(getattr(header, "acq_name", ""), source)


def _details(group: Any) -> str:
    """All else that may tell apart two groups of one name and source that have the same channels."""
    sources = sorted({_source(channel.source) for channel in group.channels})
    return " ".join([_plain(group.channel_group.comment), *sources]).strip()


def _source(source: Any) -> str:
    parts = dict.fromkeys(part.strip() for part in (source.name, source.path)) if source else {}
    return " ".join(part for part in parts if part not in ("", _NO_SOURCE))


def _plain(text: str) -> str:
    return (extract_xml_comment(text) if text.lstrip().startswith("<") else text).strip()


def _table(mdf: Any, data: bytes, timed: int, parts: list[int], recording: Recording) -> pa.Table | None:
    """The channels of the groups in `parts`, over the time channel of the group `timed`."""
    master = mdf.groups[timed].channels[mdf.masters_db[timed]] if timed in mdf.masters_db else None
    channels = [
        (index, found)
        for index in parts
        for found in _channels(mdf, data, index)
        if master is None or found.channel is not master
    ]
    if not channels:
        return None
    try:
        if master is None or getattr(master, "sync_type", 1) != 1:
            raise UnreadableError("there is none")
        records = {index: Records(mdf, index) for index in {timed, *parts}}
        seconds = physical(records[timed].raw(master), master.conversion, is_wide=False).values
    except UnreadableError as error:
        unread = ", ".join(found.name for _, found in channels if found.name)
        recording.notices.append(f"channels {unread} were not read, for want of a time channel: {error}")
        return None
    times = microseconds(seconds.to_numpy(zero_copy_only=False), recording.start_ns)
    columns: list[tuple[Channel, pa.Array]] = []
    repeats = Counter(found.name for _, found in channels)
    for index, found in channels:
        try:
            columns += list(_columns(records[index], found, is_repeated=repeats[found.name] > 1))
        except (UnreadableError, ValueError) as error:
            recording.notices.append(f"channel {found.name} was not read: {error}")
    if not columns:
        return None
    names = unique_columns(channel.name + "_label" * channel.holds_labels for channel, _ in columns)
    fields = [
        pa.field(name, values.type, metadata=as_metadata(channel))
        for name, (channel, values) in zip(names, columns, strict=True)
    ]
    schema = pa.schema([("t", pa.timestamp("us")), *fields])
    table = pa.table([pa.array(times, pa.timestamp("us")), *(values for _, values in columns)], schema=schema)
    return table.sort_by("t") if (np.diff(times) < 0).any() else table


def _channels(mdf: Any, data: bytes, index: int) -> Iterator[_Found]:
    group = mdf.groups[index]
    if mdf.version >= "4":
        parsed = {channel.address: channel for channel in group.channels}
        yield from _follow(MdfBlocks(data), parsed, group.channel_group.first_ch_addr, _SCALAR, 0)
        return
    for channel, dependency in zip(group.channels, group.channel_dependencies, strict=True):
        places = dependency.referenced_channels if dependency else []
        members = tuple(group.channels[position] for owner, position in places if owner == index)
        problem = "its elements lie in other groups" if len(members) < len(places) else ""
        yield _Found(channel.name, channel, _SCALAR, problem, members)


def _follow(
    blocks: MdfBlocks, parsed: dict[int, Any], first: int, outer: _Elements, depth: int
) -> Iterator[_Found]:
    """The channels of a chain, with a structure's members in its place. asammdf passes over some in silence."""
    for block in blocks.chain(first, b"CN", 6):
        channel = parsed.get(block.at)
        name = channel.name if channel else blocks.text(block.links[2])
        elements, part = outer, block.links[1]
        try:
            while part and blocks.read(part).kind == b"CA":
                elements, part = _elements(blocks, part, elements)
        except UnreadableError as error:
            yield _Found(name, channel, outer, str(error))
            continue
        if part and depth < _MAX_NESTING and blocks.read(part).kind == b"CN":
            for member in _follow(blocks, parsed, part, elements, depth + 1):
                is_one = channel is not None and elements is _SCALAR
                yield member._replace(structures=(*member.structures, channel)) if is_one else member
        else:
            is_plain = channel is not None and not part
            yield _Found(name, channel, elements, "" if is_plain else "its type or layout is not supported")


def _elements(blocks: MdfBlocks, at: int, outer: _Elements) -> tuple[_Elements, int]:
    """The elements of the array block at a position, within those of `outer`, and the link to what they are."""
    block = blocks.read(at, b"CA", 1)
    storage, count, flags, byte_step, bit_step = blocks.fields(block, "<xBHIiI")
    shape = blocks.fields(block, f"<{count}Q", skip=16)
    if storage or flags & _DYNAMIC_SIZE:
        raise UnreadableError("it is an array that changes its size or is spread over several groups")
    if not (shape and 0 < math.prod(shape) * len(outer) <= min(len(blocks.data) * 16, 1 << 20)):
        raise UnreadableError("it is an array that is empty or too large")
    ranks = np.arange(math.prod(shape)).reshape(shape, order="F" if flags & _INVERSE_LAYOUT else "C")
    elements = {
        prefix + "".join(f"[{n}]" for n in indices): Step(
            step.bytes + int(rank) * byte_step, step.invalidation_bits + int(rank) * bit_step
        )
        for prefix, step in outer.items()
        for indices, rank in np.ndenumerate(ranks)
    }
    return elements, block.links[0]


def _columns(records: Records, found: _Found, is_repeated: bool) -> Iterator[tuple[Channel, pa.Array]]:
    """A channel's column and that of its labels. An array is a list, and has columns for each element too."""
    if found.problem:
        raise UnreadableError(found.problem)
    description = _describe(found.channel, is_repeated)
    places = [(member, FIRST) for member in found.members]
    places = places or [(found.channel, step) for step in found.elements.values()]
    parts = [_read(records, channel, step, found.structures) for channel, step in places]
    named = {} if found.members else dict(zip(found.elements, parts, strict=True))
    if "" not in named:
        labels = [part.labels for part in parts if part.labels is not None]
        whole = Physical(
            _side_by_side([part.values for part in parts]),
            _side_by_side(labels) if len(labels) == len(parts) else None,
        )
        named = {"": whole} | (named if len(named) <= _MAX_ELEMENT_COLUMNS else {})
    for indices, part in named.items():
        channel = replace(description, name=found.name + indices)
        yield channel, part.values
        if part.labels is not None:
            yield Channel(channel.name, channel.source, channel.unit, holds_labels=True), part.labels


def _read(records: Records, channel: Any, step: Step, structures: tuple[Any, ...]) -> Physical:
    values, labels = physical(records.raw(channel, step), channel.conversion, is_wide=channel.bit_count > 53)
    invalid = records.invalid(channel, step)
    for structure in structures:
        invalid |= records.invalid(structure)
    if not invalid.any():
        return Physical(values, labels)
    valid_rows = pa.array(np.arange(records.count), mask=invalid)
    return Physical(values.take(valid_rows), None if labels is None else labels.take(valid_rows))


def _side_by_side(elements: list[pa.Array]) -> pa.Array:
    width, count = len(elements), len(elements[0])
    order = np.arange(width * count).reshape(width, count).T.ravel()
    return as_lists(pa.concat_arrays(elements).take(order), np.full(count, width))


def _describe(channel: Any, is_repeated: bool) -> Channel:
    labels, other_labels = labels_of(channel.conversion)
    description = getattr(channel, "description", b"").partition(b"\0")[0].decode("latin-1").strip()
    comments = dict.fromkeys([_plain(channel.comment) or description, *other_labels])
    limits = (channel.lower_limit, channel.upper_limit) if getattr(channel, "flags", 0) & _HAS_LIMITS else ()
    minimum, maximum = limits if limits and all(map(math.isfinite, limits)) else (None, None)
    return Channel(
        channel.name,
        source=_source(channel.source) if is_repeated else "",
        unit=_plain(channel.unit or unit_of(channel.conversion)),
        comment="; ".join(filter(None, comments)),
        labels={value: text for value, text in labels.items() if -(1 << 63) <= value < 1 << 64},
        minimum=minimum,
        maximum=maximum,
    )
