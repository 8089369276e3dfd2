"""Which of a folder's instrument definition files (IDFs) describes a run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from buslake.errors import BadInputError, SettingsError
from buslake.neutron.geometry.idf_parameters import validity
from buslake.neutron.xmlfile import read_xml

MAX_IDF_MIB = 128

_HEAD_BYTES = 16_384


class IdfFolder:
    def __init__(self, path: str, facilities: str | None) -> None:
        self.path = Path(path).expanduser()
        if not self.path.is_dir():
            raise SettingsError(f"idf_folder: {path} is not a folder")
        self._facilities = [Path(facilities).expanduser()] if facilities else []
        self._facilities.append(self.path / "Facilities.xml")

    def in_force(self, instrument: str, start: datetime) -> Path:
        """Of the instrument's files that are valid at a run's start, the one with the latest valid-from."""
        valid = []
        for path in next(filter(None, self._candidates(instrument)), []):
            try:
                first, last = _validity(path, path.stat().st_mtime_ns)
            except (BadInputError, ValueError, OSError) as error:
                raise BadInputError(
                    f"{path.name} may be the definition in force, and cannot be read: {error}"
                ) from None
            if first <= start <= last:
                valid.append((first, path))
        if not valid:
            raise BadInputError(
                f"no {instrument}_Definition*.xml in {self.path} is valid on {start:%Y-%m-%d}"
            )
        return max(valid)[1]

    def _candidates(self, instrument: str) -> Iterator[list[Path]]:
        """The files of an instrument, by ever looser rules. Short names collide, so its own name comes first."""
        names = {
            path: match[1]
            for path in sorted(self.path.iterdir())
            if (match := re.fullmatch(r"(.+?)_definition.*\.xml", path.name.casefold()))
        }
        yield [path for path, name in names.items() if name == instrument.casefold()]
        yield [path for path, name in names.items() if _plain(name) == _plain(instrument)]
        if len(others := self._other_names(instrument)) == 1:
            yield [path for path, name in names.items() if _plain(name) in others]
        declaring = {name for path, name in names.items() if _declared_name(path) == _plain(instrument)}
        if len(declaring) == 1:
            yield [path for path, name in names.items() if name in declaring]

    def _other_names(self, instrument: str) -> set[str]:
        """What the facilities files call an instrument besides: its short name, or its full one."""
        found = set()
        for path in self._facilities:
            with suppress(BadInputError):
                for entry in read_xml(path, MAX_IDF_MIB).iter("instrument"):
                    names = {_plain(entry.get(key, "")) for key in ("name", "shortname")}
                    if _plain(instrument) in names:
                        found |= names
        return found - {"", _plain(instrument)}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _declared_name(path: Path) -> str | None:
    """The name that a file gives its instrument. A folder holds hundreds of large files, so only its head is read."""
    with suppress(OSError), path.open("rb") as file:
        if match := re.search(
            rb"""<instrument(?:\s[^<>]*?)?\sname\s*=\s*["']([^"']*)""", file.read(_HEAD_BYTES)
        ):
            return _plain(match[1].decode("latin-1"))
    return None


@lru_cache(maxsize=256)
def _validity(path: Path, modified_ns: int) -> tuple[datetime, datetime]:
    return validity(read_xml(path, MAX_IDF_MIB))
