"""What the lake remembers about CAN logs and their tables."""

from typing import Any

from buslake.lake.records import FILES
from buslake.lake.snapshot import Section, Snapshot

KIND = "can"
LISTS = "messages"
"""The folder in which the vendor's lakes list a device's messages."""
OTHER_FOLDERS = ("aggregations", "mqtt", "neutron")
"""Top folders of the lake that are not devices."""

LAYOUTS = Section("can/layouts", list[dict[str, Any]])
"""Descriptions of columns for `meta.signals`, by digest, since a fleet shares them."""
TABLE_LAYOUTS = Section("can/table-layouts", str)


def device_tables(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Each device and message that has rows."""
    pairs = (folder.partition("/") for folder in snapshot.names(FILES))
    return [(top, rest) for top, _, rest in pairs if top not in OTHER_FOLDERS and not top.startswith("_")]
