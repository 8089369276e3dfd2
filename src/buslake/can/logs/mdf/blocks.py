"""The blocks of an MDF 4 file, found by following links and never outside the file."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from buslake.can.logs.containers import MAX_LOG_BYTES
from buslake.errors import BadInputError

LENGTH_IS_STALE = 0x04
"""In byte 60 of an unfinalized file: the last block of records runs on beyond the length that it states."""
MAX_BLOCKS = 200_000
_HEADER = struct.Struct("<4s4xQQ")


class UnsupportedError(Exception):
    """The file may be sound, but our own walk cannot read it."""


class TooManyBlocksError(BadInputError):
    """No bus log has so many, though a file of decoded signals may."""


def check_size(held_bytes: int, limit: int = MAX_LOG_BYTES) -> None:
    if held_bytes > limit:
        raise BadInputError(f"it unpacks to more than the limit of {limit >> 30} GiB")


class MdfBlock(NamedTuple):
    kind: bytes
    links: tuple[int, ...]
    """The first 16. `MdfBlocks.all_links` has the rest."""
    at: int
    start: int
    """Where its data begins."""
    end: int


class MdfBlocks:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.spans: list[tuple[int, int]] = []
        """Where each block that was read begins and ends."""
        self._budget = MAX_BLOCKS

    def read(self, at: int, kind: bytes = b"", links: int = 0, whole: bool = True) -> MdfBlock:
        """The block at a position, which must be of this kind and have at least this many links."""
        self._budget -= 1
        if self._budget < 0:
            raise TooManyBlocksError(f"the header's links loop, or lead to more than {MAX_BLOCKS:,} blocks")
        if at + _HEADER.size > len(self.data):
            raise BadInputError(f"the file is cut: it has {len(self.data):,} bytes, and links to byte {at:,}")
        found, length, count = _HEADER.unpack_from(self.data, at)
        start = at + _HEADER.size + 8 * count
        if not found.startswith(b"##" + kind) or count < links or start > at + length:
            raise BadInputError(f"the header is damaged: no valid {kind.decode()} block at byte {at:,}")
        if (at + length if whole else start) > len(self.data):
            raise BadInputError(f"the file is cut inside the block at byte {at:,}")
        self.spans.append((at, at + length))
        targets = struct.unpack_from(f"<{min(count, 16)}Q", self.data, at + _HEADER.size)
        return MdfBlock(found[2:], targets, at, start, at + length)

    def all_links(self, block: MdfBlock) -> Iterator[int]:
        links = memoryview(self.data)[block.at + _HEADER.size : block.start]
        return (link for (link,) in struct.iter_unpack("<Q", links))

    def chain(self, at: int, kind: bytes, links: int) -> Iterator[MdfBlock]:
        seen = set()
        while at:
            if at in seen:
                raise BadInputError(f"the header is damaged: its {kind.decode()} links loop at byte {at:,}")
            seen.add(at)
            block = self.read(at, kind, links)
            yield block
            at = block.links[0]

    def fields(self, block: MdfBlock, layout: str, skip: int = 0) -> tuple[Any, ...]:
        if block.start + skip + struct.calcsize(layout) > block.end:
            raise BadInputError(
                f"the header is damaged: the block that ends at byte {block.end:,} is too short"
            )
        return struct.unpack_from(layout, self.data, block.start + skip)

    def text(self, at: int, limit: int = 1 << 10) -> str:
        if not at:
            return ""
        block = self.read(at)
        return (
            self.data[block.start : min(block.end, block.start + limit)]
            .partition(b"\0")[0]
            .decode(errors="replace")
        )
