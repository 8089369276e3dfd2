"""Telling whether a stored file still is what was committed.

Hashing every file before every query would cost more than the queries. So on disk a file that was
found sound is *sealed*: the microseconds of its modification time are set from its digest. Any
write or plain copy breaks the seal, and the file is then hashed once more.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

import xxhash

from buslake.errors import DamagedLakeError
from buslake.lake.log.records import DataFile
from buslake.storage.base import Store

Fault = Literal["missing", "altered", "unreadable", "denied"]
_SECOND_NS = 10**9


def damage_error(store: Store, key: str, fault: Fault) -> DamagedLakeError:
    if fault == "denied":
        return DamagedLakeError(f"the lake's file {store.url(key)} may not be read, or is archived")
    return DamagedLakeError(f"the lake's file {store.url(key)} is {fault}; run buslake repair")


def seal(path: str | Path, file: DataFile) -> None:
    _set_fraction(path, _fraction_ns(file))


def open_checked(store: Store, key: str, file: DataFile) -> BinaryIO:
    """Open a file whose rows are to go into another. All its bytes are checked, so that no damage spreads."""
    stream = store.open(key)
    digest = xxhash.xxh3_64()
    try:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
        if stream.tell() != file.size or file.digest not in ("", digest.hexdigest()):
            if store.is_local and file.digest:  # a disk can rot under a seal, and queries should know
                _set_fraction(store.url(key), _fraction_ns(file) + 1000)
            raise damage_error(store, key, "altered")
    except BaseException:
        stream.close()
        raise
    stream.seek(0)
    return stream


def find_faults(store: Store, files: Mapping[str, DataFile], trust_seals: bool) -> dict[str, Fault]:
    """The files that are not as committed. A writer may have removed some of them since, which is no damage."""

    def fault_of(key: str) -> Fault | None:
        file = files[key]
        try:
            is_sealed = store.is_local and _is_sealed(os.stat(store.url(key)), file)
            if not (is_sealed and trust_seals):
                _check(store, key, file)
            if store.is_local and file.digest and not is_sealed:
                seal(store.url(key), file)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return "missing"
        except DamagedLakeError:
            return "altered"
        except PermissionError:
            return "denied"
        except OSError:
            if not store.is_local:  # the network's fault, not the file's
                raise
            return "unreadable"
        return None

    return {key: fault for key, fault in zip(files, store.each(fault_of, files), strict=True) if fault}


def _check(store: Store, key: str, file: DataFile) -> None:
    if file.digest:
        open_checked(store, key, file).close()
    elif store.stat(key).size != file.size:  # of another tool's file we know only the size
        raise damage_error(store, key, "altered")


def _fraction_ns(file: DataFile) -> int:
    return (int(file.digest, 16) % 999_998 + 1) * 1000


def _is_sealed(status: os.stat_result, file: DataFile) -> bool:
    if status.st_size != file.size:
        return False
    return not file.digest or status.st_mtime_ns % _SECOND_NS == _fraction_ns(file)


def _set_fraction(path: str | Path, fraction_ns: int) -> None:
    with suppress(OSError):  # only a file's owner may, so other readers hash it each time
        status = os.stat(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns // _SECOND_NS * _SECOND_NS + fraction_ns))
