"""Trials grown from the real excerpts. A trial repeats an excerpt's lines with new times, ids and numbers."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from uuid import UUID

import numpy as np

from buslake.demo.trial import trial_name
from tests.support import SHARED

EXCERPTS = {
    "2020 player state": ["toolbox_2020-06_state_line.metadata"],
    "2020 event dump": ["testbed_2020-09_trial_dump.json"],
    "2022 agents": ["tomcat_cdc_test_input.metadata", "tomcat_all.metadata", "tomcat_test_input.metadata"],
}
"""The three forms of line: with a copy of the payload in `message`, with nothing but that, and without it."""

_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]{8,}Z"
_NUMBER = r'(?<=":)-?\d+(?:\.\d+)?(?=[,}])'
_VALUE = re.compile(f"({_TIME}|{_NUMBER})")
_START = np.datetime64("2022-03-24T18:30", "ns")
_STEP_NS = 10_000_000


def grow(folder: Path, excerpts: Sequence[str], megabytes: float, seed: int) -> int:
    """Write one trial, and return its number of lines."""
    random = np.random.default_rng(seed)
    text = "\n".join((SHARED / "metadata" / name).read_text("utf-8").strip() for name in excerpts)
    for old in sorted(set(re.findall(_ID, text))):
        text = text.replace(old, str(UUID(bytes=random.bytes(16), version=4)))
    models = text.split("\n")
    rounds = max(round(megabytes * 1e6 / len(text)), 1)
    offsets = np.cumsum(random.integers(0, 2 * _STEP_NS, rounds * len(models)))
    times = _START + np.timedelta64(seed, "D") + offsets.reshape(rounds, -1).T
    copies = [_copies(model, at, random) for model, at in zip(models, times, strict=True)]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / trial_name(seed)).open("w", encoding="utf-8") as file:
        file.writelines(chain.from_iterable(zip(*copies, strict=True)))
    return rounds * len(models)


def _copies(model: str, times: np.ndarray, random: np.random.Generator) -> list[str]:
    """A line at each of some times. Values that are equal in the model are equal in each copy."""
    pieces = _VALUE.split(model + "\n")
    columns = {value: _vary(value, times, random) for value in dict.fromkeys(pieces[1::2])}
    template = "%s".join(piece.replace("%", "%%") for piece in pieces[::2])
    return [template % values for values in zip(*(columns[value] for value in pieces[1::2]), strict=True)]


def _vary(value: str, times: np.ndarray, random: np.random.Generator) -> list[str]:
    """New values with the model's digits. A fraction or a large number wanders, and a small integer jitters."""
    if value.endswith("Z"):
        written = np.datetime_as_string(times + random.integers(0, _STEP_NS, len(times)))
        return [time[: len(value) - 1] + "Z" for time in written.tolist()]
    number = float(value)
    digits = len(value.partition(".")[2])
    if not number.is_integer():
        walk = number + np.cumsum(random.normal(0, 0.2, len(times)))
        return [repr(x if digits > 10 else round(x, digits)) for x in walk.tolist()]
    steps = random.integers(0, 3, len(times))
    ending = ".0" if digits else ""
    return [f"{x}{ending}" for x in (int(number) + (np.cumsum(steps) if number > 5000 else steps)).tolist()]
