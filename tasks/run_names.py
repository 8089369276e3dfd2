"""Naming a run for its work. Prefect's API does not record whether a name was typed or made up."""

import re
from typing import Any, cast

from coolname.data import config

_FROM_THE_FORM = re.compile(
    "(Awesome|Rustic|Small|Gorgeous|Fantastic|Sleek|Intelligent|Unbranded|Refined|Licensed|Generic|Practical"
    "|Ergonomic|Handcrafted|Tasty|Handmade|Incredible)-[A-Z].{1,5}"
)


def run_name(given: str, work: str, may_be_typed: bool) -> str:
    """A name such as Small-Fleet could be either, so it is dropped only where nobody can have typed it."""
    if not is_made_up(given):
        return given
    return f"{work} ({given})" if may_be_typed else work


def is_made_up(name: str) -> bool:
    """The run form proposes names such as Sleek-Otter, and the server gives ones such as brave-otter."""
    adjective, _, animal = name.partition("-")
    return bool(_FROM_THE_FORM.fullmatch(name)) or (_is_in("adj_any", adjective) and _is_in("subj", animal))


def _is_in(vocabulary: str, word: str) -> bool:
    entry = cast(dict[str, Any], config[vocabulary])
    return word in entry.get("words", ()) or any(_is_in(part, word) for part in entry.get("lists", ()))
