"""Commit records and checkpoints as bytes. Each ends with a checksum, so that no damage passes for data."""

from typing import TypeVar

import msgspec
import xxhash

from buslake.errors import DamagedLakeError, SettingsError
from buslake.lake.log.snapshot import FORMAT, NO_CHECKSUM, Checkpoint, Commit

T = TypeVar("T", Commit, Checkpoint)


class _Envelope(msgspec.Struct):
    """What a record of any format has."""

    format: int
    checksum: str = NO_CHECKSUM


def encode(record: Commit | Checkpoint) -> bytes:
    data = msgspec.json.encode(record) if isinstance(record, Commit) else msgspec.msgpack.encode(record)
    body, _, ending = data.rpartition(record.checksum.encode())
    return body + xxhash.xxh3_64_hexdigest(body).encode() + ending


def decode(url: str, data: bytes, kind: type[T]) -> T:
    """Raises DamagedLakeError, or SettingsError if a newer release wrote the record."""
    parse = msgspec.json.decode if kind is Commit else msgspec.msgpack.decode
    try:
        envelope = parse(data, type=_Envelope)
        has_checksum = envelope.checksum != NO_CHECKSUM
        if has_checksum or envelope.format == FORMAT:
            body = data.rpartition(envelope.checksum.encode())[0]
            if xxhash.xxh3_64_hexdigest(body) != envelope.checksum:
                raise ValueError("its checksum is wrong")
        if envelope.format > FORMAT:
            raise SettingsError(
                f"{url} is of lake format {envelope.format}, and this buslake reads up to format {FORMAT}; "
                "upgrade buslake"
            )
        record = parse(data, type=kind)
        if isinstance(record, Checkpoint) and not has_checksum:  # format 1 has only zlib's own checks
            record.check_sections()
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise DamagedLakeError(f"{url} is damaged ({error}); run buslake repair") from error
    return record
