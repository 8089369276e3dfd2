"""How a Mantid instrument definition numbers its pixels: by lists, and on panels."""

from xml.etree.ElementTree import Element

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry.idf_locations import number, whole_number
from buslake.neutron.geometry.model import Floats, check_pixel_count
from buslake.neutron.schemas.flatbuffer import Integers

PANELS = ("rectangulardetector", "griddetector", "structureddetector")


def listed_ids(idlist: Element) -> Integers:
    spans = []
    for entry in [idlist] if "start" in idlist.attrib else idlist.findall("id"):
        first = whole_number(entry, "val" if "val" in entry.attrib else "start")
        last = first if "val" in entry.attrib else whole_number(entry, "end", first)
        step = whole_number(entry, "step", 1) or 1
        spans.append(range(first, last + (1 if step > 0 else -1), step))
    check_pixel_count(sum(map(len, spans)))
    return np.concatenate([np.zeros(0, np.int64), *(np.arange(s.start, s.stop, s.step) for s in spans)])


def panel(component: Element, kind: Element, role: str, copies: int) -> tuple[Integers, Floats]:
    """The ids of a panel's pixels, and their places in its own frame."""
    counts = {axis: max(whole_number(kind, f"{axis}pixels"), 0) for axis in "xy"} | {"z": 1}
    order = "yxz" if (component.get("idfillbyfirst") or "y").lower() == "y" else "xyz"
    if role == "griddetector":
        counts["z"] = max(whole_number(kind, "zpixels", 1), 1)
        order = (component.get("idfillorder") or "xyz").lower()
        if sorted(order) != list("xyz"):
            raise BadInputError(f"idfillorder={order!r} is not x, y and z in some order")
    check_pixel_count(max(*counts.values(), copies * counts["x"] * counts["y"] * counts["z"]))
    index = dict(zip("xyz", np.indices(tuple(counts.values())).reshape(3, -1), strict=True))
    along, row, layer = (index[axis] for axis in order)
    ids = whole_number(component, "idstart", 0) + along * whole_number(component, "idstep", 1)
    ids += (row + layer * counts[order[1]]) * whole_number(component, "idstepbyrow", counts[order[0]])
    if role == "structureddetector":
        return ids, _middles(kind, counts["x"], counts["y"])[index["y"], index["x"]]
    places = [number(kind, f"{a}start", 0) + index[a] * number(kind, f"{a}step", 0) for a in "xyz"]
    return ids, np.stack(places, axis=1)


def _middles(kind: Element, across: int, up: int) -> Floats:
    """The middle of each cell of a structured detector, by row and column."""
    vertices = [(number(vertex, "x"), number(vertex, "y"), 0) for vertex in kind.iter("vertex")]
    if len(vertices) != (across + 1) * (up + 1):
        raise BadInputError(f"{kind.get('name')} has {len(vertices)} vertices for {across} x {up} pixels")
    grid = np.reshape(vertices, (up + 1, across + 1, 3))
    return np.asarray((grid[:-1, :-1] + grid[:-1, 1:] + grid[1:, :-1] + grid[1:, 1:]) / 4)
