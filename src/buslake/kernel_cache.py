"""Keeps compiled kernels on disk. It builds on private parts of numba, whose version is therefore bounded."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache


class KernelCache(NullCache):  # type: ignore[misc]
    """Names a kernel's files by all that is compiled into it, and does without files that it cannot write.

    numba's own cache watches only the file that defines the kernel, so it goes stale when a function
    or a constant in another file changes. It also raises where no folder is writable.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    @cached_property
    def _files(self) -> Any:
        """Made on first use, when all that the kernel calls is defined."""
        try:
            cache = FunctionCache(self._kernel.py_func)
        except RuntimeError:  # no folder is writable, so every process compiles
            return NullCache()
        ingredients = [numba.config.BOUNDSCHECK, *_ingredients(self._kernel, set())]
        name = f"{cache._impl.filename_base}.{xxhash.xxh3_64_hexdigest(repr(ingredients).encode())}"
        cache._cache_file = IndexDataCacheFile(cache.cache_path, name, source_stamp="")
        return cache

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):  # a file that a power cut left empty is compiled again
            # The public method first imports all of numba's compiler, which takes a fifth of a second.
            return self._files._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            self._files.save_overload(signature, compiled)
        except Exception:  # the disk is full, or the index is damaged and has to start afresh
            with suppress(OSError):
                self._files.flush()


def _ingredients(thing: Any, seen: set[int]) -> Iterator[object]:
    """The code and constants that numba compiles in for `thing`, in a form whose repr tells them apart."""
    if isinstance(thing, np.ndarray):
        yield thing.dtype, thing.shape, thing.tobytes()
    elif isinstance(thing, tuple):
        yield getattr(thing, "_fields", None)
        for item in thing:
            yield from _ingredients(item, seen)
    elif isinstance(thing, CodeType):
        yield thing.co_code, thing.co_names
        yield from _ingredients(thing.co_consts, seen)
    elif isinstance(thing, type):
        yield thing.__qualname__, getattr(thing, "_fields", None), getattr(thing, "__members__", None)
    elif not callable(thing):
        yield thing.__name__ if isinstance(thing, ModuleType) else thing
    elif id(thing) not in seen:
        seen.add(id(thing))
        function = getattr(thing, "__wrapped__", thing)  # numba's decorators keep the plain function there
        yield getattr(thing, "targetoptions", None), getattr(function, "__name__", None)
        if isinstance(function, FunctionType):
            cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
            yield from _ingredients((function.__code__, function.__defaults__, cells), seen)
            yield from _ingredients(tuple(_globals_used(function)), seen)


def _globals_used(function: FunctionType) -> Iterator[object]:
    names = list(_names(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, ModuleType) and not value.__name__.startswith(("numba", "numpy")):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
