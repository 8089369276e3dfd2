"""The bytes behind a data link: one block or lists of them, each plain, deflated, or transposed and deflated."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from buslake.can.logs.mdf.blocks import MdfBlock, MdfBlocks, UnsupportedError, check_size
from buslake.can.logs.mdf.layout import LEAD
from buslake.errors import BadInputError
from buslake.kernels import Bytes, kernel, scratch

MAX_RECORD_BYTES = 8 << 30
_BEST_DEFLATION = 1032
_ZIP_FIELDS = 24
_TILE_ROWS = 256


class _Block(NamedTuple):
    stored: range
    size: int
    columns: int | None = None
    """How many bytes a row had before it was transposed; 1 if it was not, and None if it is not deflated."""


class Stream:
    """Finds its blocks and checks their sizes at once, and unpacks them when asked.

    What it unpacks begins with LEAD bytes that mean nothing, and is read-only as a file's bytes are,
    so that the kernels are compiled once for both.
    """

    def __init__(self, blocks: MdfBlocks, at: int, kind: bytes, to_end: bool = False) -> None:
        self._data = np.frombuffer(blocks.data, np.uint8)
        self._blocks = [_describe(blocks, block, kind, to_end) for block in _listed(blocks, at, to_end)]
        self.size = sum(block.size for block in self._blocks)
        self.stored_size = sum(len(block.stored) for block in self._blocks)

    @property
    def span(self) -> range:
        """Where in the file a stream of one plain block lies."""
        (block,) = self._blocks
        return block.stored

    def whole(self) -> Bytes:
        return self._unpack(self._blocks, self._data[:0])

    def pieces(self, record_bytes: int, count: int) -> Iterator[Bytes]:
        """The first `count` records, a block at a time. One that straddles blocks comes with the block that ends it."""
        left = record_bytes * count
        begun = self._data[:0]
        waiting: list[_Block] = []
        size = 0
        for block in self._blocks:
            waiting.append(block)
            size += block.size
            if left and size >= record_bytes:
                piece = self._unpack(waiting, begun)
                whole = min(left, size - size % record_bytes)
                yield piece[: LEAD + whole]
                begun, waiting, size, left = piece[LEAD + whole :], [], size - whole, left - whole

    def _unpack(self, blocks: list[_Block], begun: Bytes) -> Bytes:
        if not blocks:
            return self._data[:LEAD]
        if len(blocks) == 1 and blocks[0].columns is None and not len(begun):
            return self._data[blocks[0].stored.start - LEAD : blocks[0].stored.stop]
        at = LEAD + len(begun)
        size = at + sum(block.size for block in blocks)
        check_size(size)
        output = scratch(np.uint8, size)
        output[LEAD:at] = begun
        for block in blocks:
            content = self._data[block.stored.start : block.stored.stop]
            if block.columns is not None:
                content = _inflate(content, block)
            if block.columns in (None, 1):
                output[at : at + block.size] = content
            else:
                _untranspose(content, block.columns, output[at : at + block.size])
            at += block.size
        output.flags.writeable = False
        return output


def _listed(blocks: MdfBlocks, at: int, to_end: bool) -> Iterator[MdfBlock]:
    if not at:
        return
    block = blocks.read(at, whole=not to_end)
    if block.kind == b"HL":
        yield from _in_lists(blocks, blocks.read(at, b"HL", 1).links[0])
    elif block.kind == b"DL":
        yield from _in_lists(blocks, at)
    else:
        yield block


def _in_lists(blocks: MdfBlocks, first: int) -> Iterator[MdfBlock]:
    seen = {0}
    for data_list in blocks.chain(first, b"DL", 1):
        links = blocks.all_links(data_list)
        next(links)
        for link in links:
            if link in seen:
                raise BadInputError(
                    f"the header is damaged: the list at byte {data_list.at:,} repeats or lacks a block"
                )
            seen.add(link)
            yield blocks.read(link)


def _describe(blocks: MdfBlocks, block: MdfBlock, kind: bytes, to_end: bool) -> _Block:
    if block.kind == kind:
        stored = range(block.start, len(blocks.data) if to_end else block.end)
        return _Block(stored, len(stored))
    is_column = block.kind in (b"LD", b"DV") and blocks.data[8:12] >= b"4.20"
    if is_column or (block.kind, kind) == (b"CG", b"SD"):  # the latter are payloads in another data group
        raise UnsupportedError
    if block.kind != b"DZ":
        raise BadInputError(f"the header is damaged: no {kind.decode()} block at byte {block.at:,}")
    original, method, columns, size, stored_size = blocks.fields(block, "<2sBxIQQ")
    if method > 1 or original == b"DV":
        raise UnsupportedError
    start = block.start + _ZIP_FIELDS
    if start + stored_size > block.end or size > _BEST_DEFLATION * stored_size or (method and not columns):
        raise BadInputError(f"the compressed block at byte {block.at:,} is damaged: its sizes are impossible")
    return _Block(range(start, start + stored_size), size, columns if method else 1)


def _inflate(stored: Bytes, block: _Block) -> Bytes:
    from isal import igzip_lib

    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        content = inflater.decompress(stored.data, block.size + 1)
    except igzip_lib.IsalError:  # type: ignore[misc]
        content = b""
    if len(content) != block.size or not inflater.eof:
        raise BadInputError(f"the compressed data at byte {block.stored.start:,} is damaged")
    return np.frombuffer(content, np.uint8)


@kernel
def _untranspose(content: Bytes, columns: int, output: Bytes) -> None:
    """Turn columns back into rows. The bytes after the last whole row were left in order."""
    rows = content.size // columns
    for first in range(0, rows, _TILE_ROWS):
        for column in range(columns):
            for row in range(first, min(first + _TILE_ROWS, rows)):
                output[np.uint64(row * columns + column)] = content[np.uint64(column * rows + row)]
    for at in range(rows * columns, content.size):
        output[at] = content[at]
