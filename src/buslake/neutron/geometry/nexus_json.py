"""A run start's `nexus_structure` as a tree, whichever of the two JSON dialects it is written in."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry.model import Floats

MAX_STRUCTURE_MIB = 1024
MAX_LINKS = 16


class Config(msgspec.Struct):
    """The settings of a dataset, a link or a stream."""

    name: Any = None
    source: Any = None
    topic: Any = None
    writer_module: Any = None
    value_units: Any = None
    values: msgspec.Raw = msgspec.Raw()


class _Item(msgspec.Struct):
    """One object of the JSON. Values stay unparsed until needed, so only one large array is in memory at a time."""

    name: Any = None
    type: Any = None
    module: Any = None
    target: Any = None
    values: msgspec.Raw = msgspec.Raw()
    config: Config | None = None
    stream: Config | None = None
    attributes: Any = None
    children: "list[_Item | str | None] | None" = None
    nexus_structure: "_Item | None" = None


@dataclass(eq=False)
class NexusNode:
    """A NeXus group, dataset or link."""

    name: str
    parent: "NexusNode | None"
    attributes: dict[str, Any] = field(default_factory=dict)
    children: dict[str, "NexusNode"] = field(default_factory=dict)
    values: msgspec.Raw | None = None
    link: "str | NexusNode | None" = None
    streams: list[Config] = field(default_factory=list)
    """Those that fill this group while the run counts."""

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else ""

    @property
    def nx_class(self) -> str | None:
        return self.attribute("NX_class")

    def attribute(self, name: str) -> str | None:
        return _text(self.attributes.get(name))

    def walk(self) -> Iterator["NexusNode"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def get(self, path: str, links: int = 0) -> "NexusNode | None":
        """The node at an absolute path, or at one relative to this group, with links followed."""
        node: NexusNode | None = self
        while node and node.parent and path.startswith("/"):
            node = node.parent
        for step in path.split("/"):
            if node and node.streams and step == "value" and step not in node.children:
                continue  # the stream will make that dataset, and its group stands for it
            if node and step not in ("", "."):
                node = node.parent if step == ".." else node.children.get(step)
                node = node and node._target(links)
        return node

    def _target(self, links: int) -> "NexusNode":
        """The node that a link leads to, or else this one.

        The answer is kept, or paths through many links would take exponential time.
        """
        if isinstance(self.link, str) and self.parent:
            if links > MAX_LINKS or (target := self.parent.get(self.link, links + 1)) is None:
                raise BadInputError(f"the link {self.path} leads nowhere")
            self.link = target
        return self.link if isinstance(self.link, NexusNode) else self

    def text(self) -> str | None:
        return _text(msgspec.json.decode(self.values)) if self.values else None

    def numbers(self) -> Floats:
        if not self.values:
            raise BadInputError(f"{self.path} has no fixed value")
        return numbers(msgspec.json.decode(self.values), self.path)


def numbers(values: object, where: str) -> Floats:
    try:
        array = np.asarray(values, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise BadInputError(f"{where} is not an array of numbers") from None
    if not np.isfinite(array).all():
        raise BadInputError(f"{where} holds a value that is not a number")
    return array


def parse(text: str) -> NexusNode:
    if len(text) > (MAX_STRUCTURE_MIB << 20):
        raise BadInputError(f"it is over the limit of {MAX_STRUCTURE_MIB} MiB")
    item = msgspec.json.decode(text.removeprefix("\ufeff"), type=_Item)
    root = NexusNode("", None)
    _add_children(root, item.nexus_structure or item)
    return root


def _add_children(group: NexusNode, item: _Item) -> None:
    for child in item.children or ():
        if not isinstance(child, _Item):
            continue  # a placeholder that the control system did not fill in
        config = child.config or child.stream or Config()
        kind = child.module or child.type
        if kind not in ("group", "dataset", "link", None):
            config.writer_module = str(config.writer_module or kind)
            config.value_units = config.value_units or _text(_attributes(child.attributes).get("units"))
            group.streams.append(config)
            continue
        node = NexusNode(str(config.name or child.name), group, _attributes(child.attributes))
        node.values = config.values or child.values or None
        node.link = str(config.source or child.target) if kind == "link" else None
        group.children[node.name] = node
        _add_children(node, child)


def _attributes(given: object) -> dict[str, Any]:
    if isinstance(given, list):
        return {str(entry.get("name")): entry.get("values") for entry in given if isinstance(entry, dict)}
    return given if isinstance(given, dict) else {}


def _text(value: object) -> str | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return None if value is None else str(value).strip()
