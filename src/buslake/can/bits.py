"""What the compiled kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]
i64 = cast(Callable[[Any], int], np.int64)
"""Widens a byte or a short in a kernel, where arithmetic would otherwise turn unsigned."""
F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, keep the result on disk, and run without the GIL."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: F) -> F:
    """A part of a kernel. Inlining it spares the reference counting of its arrays."""
    return cast(F, numba.njit(inline="always")(function))


@intrinsic  # type: ignore[untyped-decorator]
def _unaligned(typing_context: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        word = context.get_value_type(numba.int64).as_pointer()
        return builder.load(builder.bitcast(builder.gep(start, [arguments[1]]), word), align=1)

    return numba.int64(data, numba.int64), generate


@inlined
def load(data: Bytes, at: int) -> int:
    """Eight little-endian bytes. Those outside the buffer read as zero, so no position is unsafe."""
    if 0 <= at <= data.size - 8:
        return _unaligned(data, at)  # type: ignore[no-any-return]
    word = 0
    for index in range(max(at, 0), min(at + 8, data.size)):
        word |= i64(data[index]) << 8 * (index - at)
    return word


@inlined
def low_bits(word: int, count: int) -> int:
    return word if count >= 64 else word & (1 << count) - 1


@inlined
def shift_down(word: int, count: int) -> int:
    """A logical shift, by 0 to 63."""
    return i64(np.uint64(word) >> np.uint64(count))
