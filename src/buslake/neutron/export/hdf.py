"""NeXus groups and fields in HDF5."""

import itertools
import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from buslake.kernels import Integers

EPOCH = "1970-01-01T00:00:00Z"
_NAME_LENGTH = 120
_RESERVED = {"depends_on"}
"""scippnexus takes any child of this name for a link to a transformation, and then cannot load its parent."""


@contextmanager
def new_file(path: Path) -> Iterator[h5py.File]:
    """A file that is on the disk when the block ends. A failure to write raises a plain OSError."""
    # With no buffers, values go straight from our arrays to the file. h5py would only print a failure to flush one.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_cache(0, 1, 0, 0)
    access.set_sieve_buf_size(0)
    access.set_file_locking(False, ignore_when_disabled=True)
    try:
        with h5py.File(h5py.h5f.create(os.fsencode(path), fapl=access)) as file:
            yield file
    except (OSError, RuntimeError, ValueError) as error:  # HDF5 gives the cause only in its text
        if found := re.search(r"errno = (\d+)", str(error)):
            raise OSError(f"{os.strerror(int(found[1]))}: the NeXus file could not be written") from None
        raise
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())


def group(parent: h5py.Group, name: str, nx_class: str) -> h5py.Group:
    made = parent.create_group(name)
    made.attrs["NX_class"] = nx_class
    return made


def field(parent: h5py.Group, name: str | None, value: ArrayLike, **attributes: object) -> h5py.Dataset:
    """Text is of fixed length, which Mantid's older readers need. A field with no name is for linking."""
    if isinstance(value, str):
        value = np.array(value.encode(), text_type(len(value.encode())))
    return with_attributes(parent.create_dataset(name, data=value), **attributes)


def empty_field(
    parent: h5py.Group, name: str, shape: tuple[int, ...], dtype: DTypeLike, **attributes: object
) -> h5py.Dataset:
    return with_attributes(parent.create_dataset(name, shape, dtype), **attributes)


def with_attributes(dataset: h5py.Dataset, **attributes: object) -> h5py.Dataset:
    """Those that are None are left out."""
    for name, value in attributes.items():
        if value is not None:
            dataset.attrs[name] = value.replace("\0", "") if isinstance(value, str) else value
    return dataset


def text_type(size: int) -> Any:
    return h5py.string_dtype("utf-8", max(size, 1))


def free_name(text: str, *taken: Container[str]) -> str:
    """The name nearest to a text that NeXus allows, and that is in none of some groups."""
    stem = re.sub(r"\W", "_", text[:_NAME_LENGTH], flags=re.ASCII) or "unnamed"
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if not any(name in in_use for in_use in (_RESERVED, *taken)))


def place(component: h5py.Group, position: Sequence[float | None]) -> None:
    """Put a component at x, y and z in metres, if those are known."""
    if None in position:
        return
    vector = np.array(position, float)
    distance = float(np.linalg.norm(vector))
    translation = field(
        group(component, "transformations", "NXtransformations"),
        "position",
        distance,
        transformation_type="translation",
        vector=vector / distance if distance else np.array([0.0, 0.0, 1.0]),
        units="m",
        depends_on=".",
    )
    field(component, "depends_on", translation.name)


def iso_time(time_ns: int) -> str:
    return f"{np.datetime64(time_ns, 'ns')}".rstrip("0").rstrip(".") + "Z"


def seconds_after(start_ns: int, times_ns: Integers) -> NDArray[np.float64]:
    """Mantid takes a log's times only as seconds. A quarter of a nanosecond more keeps readers that truncate exact."""
    since = times_ns - start_ns
    return (since + np.sign(since) / 4) / 1e9
