"""Telling a run name that somebody typed from one that Prefect made up. Its API does not record which it is."""

import re
from typing import Any, cast

from coolname.data import config

_FROM_THE_FORM = re.compile(
    "(Awesome|Rustic|Small|Gorgeous|Fantastic|Sleek|Intelligent|Unbranded|Refined|Licensed|Generic|Practical"
    "|Ergonomic|Handcrafted|Tasty|Handmade|Incredible)-[A-Z].{1,5}"
)


def is_made_up(name: str) -> bool:
    """The run form proposes names such as Sleek-Otter, and the server gives ones such as brave-otter."""
    adjective, _, animal = name.partition("-")
    return bool(_FROM_THE_FORM.fullmatch(name)) or (_is_in("adj_any", adjective) and _is_in("subj", animal))


def _is_in(vocabulary: str, word: str) -> bool:
    entry = cast(dict[str, Any], config[vocabulary])
    return word in entry.get("words", ()) or any(_is_in(part, word) for part in entry.get("lists", ()))
