"""Reading Mantid's XML files."""

import codecs
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from buslake.errors import BadInputError


def read_xml(path: Path, limit_mib: int) -> Element:
    return parse_xml(read_text(path, limit_mib), str(path))


def read_text(path: Path, limit_mib: int) -> str:
    """A file in UTF-8 or UTF-16, or else in Latin-1."""
    limit = limit_mib << 20
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInputError(f"{path} is not readable XML: {error}") from error
    if len(data) > limit:
        raise BadInputError(f"{path} is over the limit of {limit_mib} MiB")
    try:
        return data.decode("utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig").lstrip()
    except UnicodeError:
        return data.decode("latin-1").lstrip()


def parse_xml(text: str, name: str) -> Element:
    """The root element, with names in lower case and without their namespaces."""
    try:
        root: Element = fromstring(text)
    except (ParseError, ValueError, LookupError) as error:
        raise BadInputError(f"{name} is not readable XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {name.lower(): value.strip() for name, value in element.attrib.items()}
    return root
