"""JSON text in one buffer, and Arrow columns cut from it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from buslake.mqtt.ingest import json_kernels
from buslake.mqtt.ingest.json_kernels import Array
from buslake.mqtt.metadata_file import MAX_DEPTH


def spans_of(starts: Array, ends: Array) -> Array:
    return np.stack([starts, ends], axis=1).astype(np.int32)


class JsonText:
    """A buffer of JSON text, in which values are found and from which columns are cut.

    A span is a start and an end in the buffer. An empty span stands for a value that is absent.
    """

    def __init__(self, buffer: bytes | pa.Buffer) -> None:
        self.bytes, self._words = _bytes_and_words(memoryview(buffer).toreadonly())

    def find(self, objects: Array, keys: Sequence[str]) -> tuple[Array, Array]:
        """Look up keys in some objects.

        Returns the spans of the values, indexed by key and then by object, and each object's verdict, such
        as `json_kernels.KNOWN_KEYS`.
        """
        names = [key.encode() for key in keys]
        values = np.zeros((len(keys), len(objects), 2), np.int32)
        verdicts = np.empty(len(objects), np.uint8)
        json_kernels.find_values(
            self.bytes,
            self._words,
            objects,
            np.frombuffer(b"".join(names), np.uint8),
            np.cumsum([0, *map(len, names)]),
            np.empty(MAX_DEPTH, np.uint8),
            np.zeros(len(keys) + 1, np.int64),
            values,
            verdicts,
        )
        return values, verdicts

    def kinds(self, values: Array) -> int:
        return json_kernels.kinds_of(self.bytes, values)

    def strings(self, values: Array, unquote: bool = True) -> pa.StringArray:
        """Return the values as they are written, or with `unquote` strings as the text they stand for."""
        out = pa.allocate_buffer(int((values[:, 1] - values[:, 0]).sum()) + 16)
        offsets = np.zeros(len(values) + 1, np.int32)
        present = np.empty(len(values), np.bool_)
        views = _bytes_and_words(memoryview(out))
        json_kernels.copy_values(self.bytes, self._words, values, unquote, *views, offsets, present)
        validity = pa.py_buffer(np.packbits(present, bitorder="little"))
        return pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), out, validity)

    def cut(self, span: Array) -> bytes:
        return self.bytes[span[0] : span[1]].tobytes()


def _bytes_and_words(memory: memoryview) -> tuple[Array, Array]:
    """View memory as bytes, and as the overlapping 64-bit words that start at each byte."""
    return np.frombuffer(memory, np.uint8), np.ndarray(max(len(memory) - 7, 0), "<u8", memory, strides=(1,))
