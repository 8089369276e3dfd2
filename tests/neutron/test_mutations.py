"""Seeded damage to every format that we read ourselves. BUSLAKE_FUZZ=100 runs a hundred times as much."""

import json
import os
import random
import re
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
import streaming_data_types as public
from streaming_data_types.area_detector_ad00 import Attribute
from streaming_data_types.dataarray_da00 import Variable

from buslake.demo import neutron_wire as wire
from buslake.errors import BadInputError
from buslake.neutron.geometry import idf, nexus
from buslake.neutron.tables import EVENTS, PULSE_MESSAGES
from buslake.neutron.xmlfile import read_xml
from tests.neutron.beamline import histogram
from tests.neutron.samples import ARM, CUBES, IDF, decoded, rows
from tests.neutron.schemas.messages import by_period, one_of_each

SCALE = int(os.environ.get("BUSLAKE_FUZZ", "1"))
PAYLOADS = [
    public.serialise_ev42(
        "a", 1, 5, [1, 2], [3, 4], {"period_number": 1, "run_state": 1, "proton_charge": 2}
    ),
    public.serialise_ev44("b", 2, [10, 20], [0, 1], [1, 2, 3], [4, 5, 6]),
    wire.pu00("c", 1, 7, 1, 0.5),
    public.serialise_f144("d", 1.5, 9),
    public.serialise_f144("d", np.array([2**60, 2]), 9),
    wire.encode("f142", {0: "e", 1: np.uint8(22), 2: {0: ["x", "yz"]}, 3: np.uint64(4), 4: np.uint16(3)}),
    wire.encode("f142", {0: "e", 1: np.uint8(21), 2: {0: "text"}}),
    public.serialise_tdct("f", [1, 2], 3),
    wire.pl72("1", 5, structure="{}", spectrum_map=([1], [2])),
    public.serialise_6s4t("job", stop_time=5),
    histogram(1, [[1, 2, 3], [4, 5, 6]]),
    *one_of_each(1),
    by_period(1, np.ones((2, 2, 3))),
    public.serialise_se00("g", 0, 5, 0, 0, np.array([2**60, 2]), value_timestamps=[6, 7]),
    public.serialise_se00("g", 0, 5, 0, 0, np.array([1, 2], "f4")),
    public.serialise_ad00(
        "h", 1, 5, np.ones(2), [Attribute("gain", "", "", 2.5), Attribute("mode", "", "", "x")]
    ),
    public.serialise_da00("i", 5, [Variable("signal", 3), Variable("errors", 1.5), Variable("note", "text")]),
]
WORDS = [0, 1, 2, 4, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFC, 0xFFFFFFFF]


def damaged(payload, dice):
    data = bytearray(payload)
    for _ in range(dice.choice([1, 1, 2, 5])):
        at = dice.randrange(len(data) + 1)
        match dice.randrange(4):
            case 0:
                data[at : at + 1] = dice.randbytes(1)
            case 1:
                data[at & ~3 : (at & ~3) + 4] = dice.choice(WORDS).to_bytes(4, "little")
            case 2:
                data[at & ~1 : (at & ~1) + 1] = bytes([dice.randrange(40)])
            case _:
                del data[max(at, len(data) - dice.randrange(40)) :]
    return bytes(data)


def digest(contents):
    tables = [(table.name, repr(rows(contents, table, *table.columns))) for table in dict(contents.rows)]
    return (
        sorted(tables),
        contents.rejects,
        [getattr(command, "start", command) for command in contents.commands],
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_a_damaged_message_is_read_or_refused_whole_and_never_from_its_neighbours_bytes(seed):
    dice = random.Random(seed)
    payloads = [damaged(payload, dice) for payload in PAYLOADS * 70]
    # The same messages between other neighbours: a read past either end would give another result.
    results = [
        decoded(*(p for payload in payloads for p in (payload, bytes([filler]) * 64))) for filler in (0, 1)
    ]
    for contents in results:
        contents.rejects[:] = [reject for reject in contents.rejects if reject.offset % 2 == 0]
    assert digest(results[0]) == digest(results[1])
    contents = results[0]
    refused = {reject.offset for reject in contents.rejects}
    stored = {
        at
        for table in dict(contents.rows).keys() - {EVENTS}
        for (at,) in rows(contents, table, "kafka_offset")
    }
    assert min(len(refused), len(stored)) > 100
    assert not refused & stored
    assert sum(count for (count,) in rows(contents, PULSE_MESSAGES, "events")) == len(
        rows(contents, EVENTS, "tof_ns")
    )


def test_no_cut_of_a_message_passes_for_a_different_whole_one():
    for payload in PAYLOADS:
        cuts = decoded(*(payload[:length] for length in range(len(payload))))
        for length in set(range(len(payload))) - {reject.offset for reject in cuts.rejects}:
            assert digest(decoded(payload[:length])) == digest(decoded(payload))


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    1e308,
    10**400,
    "",
    ".",
    "..",
    "/",
    "first",
    [],
    [[]],
    {},
    [1, [2]],
    [-1] * 3,
    [[9] * 3],
    {"name": []},
]


def scrambled(value, dice, chance):
    if dice.random() < chance:
        return dice.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: scrambled(inner, dice, chance) for key, inner in value.items() if dice.random() > chance}
    if isinstance(value, list):
        return [scrambled(inner, dice, chance) for inner in value if dice.random() > chance]
    return value


def check(geometry):
    for bank in geometry.banks:
        assert bank.positions.shape == (len(bank.ids), 3)
    return bool(geometry.banks)


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_a_damaged_structure_is_read_or_refused(seed):
    dice, read = random.Random(seed), 0
    for structure in [ARM, CUBES] * 400:
        with suppress(BadInputError, msgspec.MsgspecError), np.errstate(all="ignore"):
            read += check(nexus.read(json.dumps(scrambled(structure, dice, 0.008)), lambda _: 1))
    assert read > 200


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_a_damaged_definition_is_read_or_refused(seed, tmp_path):
    dice, read = random.Random(seed), 0
    words = [*re.findall(r'="([^"]*)"', IDF), "", "-1", "0", "1e308", "nan", "4294967295", "0.5"]
    for _ in range(400):
        text = re.sub(
            r'="[^"]*"', lambda m: f'="{dice.choice(words)}"' if dice.random() < 0.02 else m[0], IDF
        )
        text = re.sub(r"<[^<>]*/>", lambda m: m[0] * dice.choices([0, 1, 2], [1, 40, 1])[0], text)
        (tmp_path / "idf.xml").write_text(text)
        with suppress(BadInputError), np.errstate(all="ignore"):
            read += check(idf.read(read_xml(tmp_path / "idf.xml", 1), datetime.now(UTC), lambda _: 1))
    assert read > 100
