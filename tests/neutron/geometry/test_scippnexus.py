"""Positions in NeXus structures against scippnexus, which reads the same structure from a file."""

import json
from itertools import pairwise

import h5py
import numpy as np
import pytest

from buslake.neutron.records import Motor, MotorReading
from tests.neutron.samples import chain, dataset, detector, group, instrument, located, positions, step

snx = pytest.importorskip("scippnexus")


def write(parent, node):
    for child in node["children"]:
        if "config" in child:
            made = parent.create_dataset(child["config"]["name"], data=child["config"]["values"])
        else:
            write(made := parent.create_group(child["name"]), child)
        made.attrs.update({entry["name"]: entry["values"] for entry in child["attributes"]})


def by_scippnexus(structure, path):
    with h5py.File(path, "w") as file:
        write(file, structure)
    with snx.File(path) as file:
        bank = snx.compute_positions(file["entry/instrument/bank"][()])["data"]
    places = bank.coords["position"].broadcast(sizes=bank.sizes).values.reshape(-1, 3)
    return dict(zip(bank.coords["detector_number"].values.ravel().tolist(), places, strict=True))


def random_chain(random):
    names = ["first", "second", "third", "fourth", "."]
    for name, following in pairwise(names):
        kind, units = [("translation", "mm"), ("translation", "m"), ("rotation", "deg"), ("rotation", "rad")][
            random.integers(4)
        ]
        vector = random.normal(size=3)
        offset = {"offset": random.normal(size=3).tolist(), "offset_units": "m"}
        unit_vector = (vector / np.linalg.norm(vector)).tolist()
        yield step(name, kind, random.uniform(-90, 90), unit_vector, units, following, **offset)


def bank(ids, offsets, steps, *more, **attributes):
    lists = [dataset(f"{axis}_pixel_offset", values, units="mm") for axis, values in offsets.items()]
    children = [dataset("detector_number", ids), *lists, dataset("depends_on", "chain/first"), chain(*steps)]
    return instrument(group("bank", "NXdetector", *children, *more, **attributes))


@pytest.mark.parametrize(
    ("grid", "shapes", "attributes"),
    [
        ((6,), {"x": (6,), "y": (6,), "z": ()}, {}),
        ((2, 3), {"x": (2, 3), "y": (2, 3)}, {}),
        ((2, 3), {"x": (3,), "y": (2,)}, {}),
        ((3, 2), {"x": (3,), "y": (2,), "z": ()}, {}),
        ((4, 2, 3), {"x": (2, 3), "y": (2, 3), "z": (4,)}, {}),
        ((3, 3), {"x": (3,), "y": (3,)}, {"axes": ["x_pixel_offset", "y_pixel_offset"]}),
        ((3, 3), {"x": (3,), "y": (3,)}, {"axes": ["y_pixel_offset", "x_pixel_offset"]}),
    ],
)
def test_random_chains_and_offsets_give_scippnexus_positions(tmp_path, grid, shapes, attributes):
    random = np.random.default_rng(len(str((grid, shapes, attributes))))
    ids = random.permutation(np.prod(grid)).reshape(grid)
    offsets = {axis: random.uniform(-500, 500, shape).tolist() for axis, shape in shapes.items()}
    counts = dataset("data", np.zeros(grid).tolist())
    axes = [f"dimension_{index}" for index in range(len(grid))]
    structure = bank(ids.tolist(), offsets, random_chain(random), counts, **{"axes": axes} | attributes)
    expected = by_scippnexus(structure, tmp_path / "bank.nxs")
    assert positions(located(structure)) == {key: pytest.approx(at, abs=1e-9) for key, at in expected.items()}


def test_a_bank_laid_out_as_at_ess_is_where_its_fixed_twin_is(tmp_path):
    """It has a streamed motor with alarms, an offset of one 0, and lists of offsets for a square of ids."""
    ids, offsets = [[1, 2], [3, 4]], {"x": [-1.0, 1.0], "y": [-5.0, 5.0]}
    swing = {"transformation_type": "rotation", "vector": [0, 1, 0], "depends_on": "."}
    streams = [
        {"module": module, "config": {"source": "arm.RBV", "topic": "motion", "value_units": "degrees"}}
        for module in ("al00", "f144")
    ]
    out = step("first", "translation", 2.0, [0, 0, 1], "m", "second")
    motor = group("second", "NXlog", *streams, offset=0, **swing)
    twin = bank(
        ids,
        offsets,
        [out, dataset("second", 30.0, units="deg", **swing)],
        dataset("data", [[0, 0], [0, 0]]),
        axes=["y_pixel_offset", "x_pixel_offset"],
    )
    expected = by_scippnexus(twin, tmp_path / "bank.nxs")
    for layout in (ids, [1, 2, 3, 4]):
        found = located(
            bank(layout, offsets, [out, motor]), readings=[MotorReading(Motor("arm.RBV", "motion"), 30)]
        )
        assert positions(found) == {key: pytest.approx(at, abs=1e-12) for key, at in expected.items()}
        assert found.note is None


def test_components_may_be_placed_by_distance_and_a_turning_sample_needs_no_motor():
    stream = {"module": "f144", "config": {"source": "omega", "topic": "motion"}}
    turn = group(
        "first", "NXlog", stream, transformation_type="rotation", vector=[0, 1, 0], depends_on="second"
    )
    lift = step("second", "translation", 1, [0, 0, 1], "m")
    found = located(
        instrument(
            group("accelerator", "NXsource", dataset("probe", "proton"), dataset("depends_on", ".")),
            group("facility", "NXsource"),
            group("moderator", "NXmoderator", dataset("distance", -900, units="cm")),
            group("can", "NXsample", dataset("depends_on", "chain/first"), chain(turn, lift)),
            group("m1", "NXmonitor", dataset("detector_id", 7), dataset("distance", -3)),
            group("m2", "NXmonitor"),
        )
    )
    components = json.loads(found.components)["components"]
    assert {c["name"]: c["z"] for c in components} == {"moderator": -8, "can": 1, "m1": -2, "m2": None}
    assert (positions(found), found.motors, found.note) == ({7: (0, 0, -2)}, [], None)


def test_a_transformation_may_link_to_the_value_that_a_stream_will_write():
    stream = {"module": "f144", "config": {"source": "a4", "topic": "motion", "value_units": "degrees"}}
    link = {"module": "link", "config": {"name": "value", "source": "/entry/instrument/a4/value"}}
    turn = group("first", "NXlog", link, transformation_type="rotation", vector=[0, 0, 1])
    structure = instrument(detector(chain(turn)), group("a4", "NXlog", stream))
    found = located(structure, readings=[MotorReading(Motor("a4", "motion"), 90)])
    assert positions(found) == {1: pytest.approx((0, 0.1, 0)), 2: pytest.approx((-0.2, 0, 0))}
