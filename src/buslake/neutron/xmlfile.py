"""Reading Mantid's XML files."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from buslake.errors import BadInputError


def read_xml(path: Path, limit_mib: int) -> Element:
    """The root element, with names in lower case and without their namespaces."""
    try:
        limit = limit_mib << 20
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise BadInputError(f"{path} is over the limit of {limit_mib} MiB")
        root: Element = fromstring(data.lstrip())
    except (OSError, ParseError, ValueError, LookupError) as error:
        raise BadInputError(f"{path} is not readable XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {name.lower(): value.strip() for name, value in element.attrib.items()}
    return root
