"""The registry of log formats.

A reader is named and not imported, so that a run with nothing new loads none of them, nor numba.
"""

import pkgutil
import re
from typing import TYPE_CHECKING, NamedTuple

from buslake.errors import BadInputError

if TYPE_CHECKING:
    from buslake.can.frames import Recording

FIRST_BYTES = 256
"""How much of a file the patterns of a format are shown."""


class LogFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    """In lower case. They decide which files are logs; the first bytes decide how each is read."""
    signature: bytes
    """A regular expression for the first bytes of a file, once it is out of any container."""
    reader: str
    """As `module:function`. It takes the bytes and the timezone setting, and returns a Recording.

    It raises BadInputError for a file that it cannot read; a ValueError counts as that too.
    """
    holds_frames: bytes | None = None
    """For a format that can also hold decoded signals: the first bytes of a file that is sure to hold frames."""


LOG_FORMATS = [
    LogFormat(
        "MDF",
        (".mf4", ".mfc", ".mfe", ".mfm", ".mdf"),
        signature=rb"MDF     |UnFinMF ",
        reader="buslake.can.logs.mdf.reader:read_mdf",
        holds_frames=rb"Generic File|.{16}CE ",  # a CANedge wrote it
    ),
]


def log_suffixes() -> tuple[str, ...]:
    """The suffixes of all formats, each once."""
    return tuple(dict.fromkeys(suffix for log_format in LOG_FORMATS for suffix in log_format.suffixes))


def describe_suffixes() -> str:
    """List the suffixes for a message to the user."""
    *others, last = (suffix.upper() for suffix in log_suffixes())
    return f"{', '.join(others)} or {last}"


def read_log(data: bytes, zone: str) -> "Recording":
    """Read an unwrapped log with the first format that knows its first bytes, or raise BadInputError."""
    if not data:
        raise BadInputError("the file is empty")
    for log_format in LOG_FORMATS:
        if re.match(log_format.signature, data[:FIRST_BYTES], re.DOTALL):
            try:
                recording: Recording = pkgutil.resolve_name(log_format.reader)(data, zone)
            except ValueError as error:
                raise BadInputError(f"not readable as {log_format.name}: {error}") from error
            if not recording.whole_bytes:  # a reader that knows nothing of cut records has read it all
                recording.whole_bytes = recording.trusted_bytes = len(data)
            return recording
    names = " or ".join(log_format.name for log_format in LOG_FORMATS)
    raise BadInputError(f"not an {names} file: it starts with {data[:8]!r}")


def needs_database(first_bytes: bytes) -> bool:
    """Tell whether a file is sure to hold frames, which only a database can decode."""
    patterns = (log_format.holds_frames or log_format.signature for log_format in LOG_FORMATS)
    return any(re.match(pattern, first_bytes, re.DOTALL) for pattern in patterns)
