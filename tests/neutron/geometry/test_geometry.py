"""Pixel positions against values worked out by hand, and what happens to those that cannot be known."""

import json
import math

import h5py
import numpy as np
import pytest

from buslake.errors import SettingsError
from buslake.neutron.geometry import model
from tests.neutron.samples import (
    ARM,
    CUBES,
    IDF,
    chain,
    dataset,
    detector,
    group,
    instrument,
    located,
    positions,
    step,
)

UNPLACED = (None, None, None)
AHEAD = step("first", "translation", 1, [0, 0, 1], "m")


def near(expected):
    return {
        key: value if value == UNPLACED else pytest.approx(value, abs=1e-12)
        for key, value in expected.items()
    }


def legacy(node):
    """The same structure in the older dialect, with attributes as a plain map."""
    fields = {"type": "dataset", **node["config"]} if "config" in node else dict(node)
    fields["attributes"] = {entry["name"]: entry["values"] for entry in node.get("attributes", [])}
    return fields | {"children": [legacy(child) for child in node.get("children", [])]}


@pytest.mark.parametrize(
    "structure", [ARM, legacy(ARM), {"nexus_structure": ARM}, "\ufeff" + json.dumps(ARM)]
)
def test_a_chain_is_applied_from_the_pixel_outwards_with_its_units(structure):
    found = located(structure)
    pixels = {
        (row["pixel_id"], row["is_monitor"]): (row["x"], row["y"], row["z"]) for row in found.rows.to_pylist()
    }
    # (0.1, 0, 0) turns to (0, 0.1, 0), goes 3 m along z, swings from z to x, and rises 5 mm.
    # (0, 0.2, 0) turns to (-0.2, 0, 0), and the swing takes -x to z.
    assert pixels == near({(1, False): (3, 0.105, 0), (2, False): (3, 0.005, 0.2), (1, True): (0, 0, -2)})
    assert (found.origin, found.note, found.rows["shape"][0].as_py()) == ("nexus_structure", None, "cylinder")
    shape = json.loads(found.rows["shape_json"][0].as_py())
    assert shape == {"vertices": [[0, 0, 0], [0.004, 0, 0], [0, 0.01, 0]], "cylinders": [[0, 1, 2]]}


def test_a_shape_for_the_whole_detector_places_pixels_at_their_middles():
    assert positions(located(CUBES)) == near({7: (1, 1, 0), 8: (1, 1, 6)})
    vertices = dataset("vertices", [[0, 0, 0], [1, 0, 0], [0, 4, 0], [0, 8, 0]], units="m")
    tubes = [vertices, dataset("cylinders", [[0, 1, 2], [2, 1, 3]]), dataset("detector_number", [6, 5])]
    bank = group(
        "bank",
        "NXdetector",
        dataset("detector_number", [5, 6]),
        group("detector_shape", "NXcylindrical_geometry", *tubes),
    )
    assert positions(located(instrument(bank))) == near({5: (0, 6, 0), 6: (0, 2, 0)})


def test_a_log_with_one_fixed_value_places_its_pixels():
    log = group(
        "first",
        "NXlog",
        dataset("value", [2, 2], units="m"),
        transformation_type="translation",
        vector=[1, 0, 0],
    )
    assert positions(located(instrument(detector(chain(log))))) == near({1: (2.1, 0, 0), 2: (2, 0.2, 0)})


def test_the_real_geometry_samples(shared):
    def convert(name, item):
        attributes = {key: np.asarray(value).tolist() for key, value in item.attrs.items()}
        attributes = {
            key: value[0].decode() if isinstance(value, list) and isinstance(value[0], bytes) else value
            for key, value in attributes.items()
        }
        if isinstance(item, h5py.Group):
            return group(name, attributes.get("NX_class"), *(convert(*pair) for pair in item.items()))
        return dataset(
            name, item[()].decode() if isinstance(item[()], bytes) else item[()].tolist(), **attributes
        )

    with h5py.File(shared / "neutron" / "minimal_example_with_geometry.nxs") as file:
        found = located(convert("", file))
    assert positions(found) == near(
        {2: (-0.55, 0.55, 5), 3: (0.55, 0.55, 5), 0: (-0.55, -0.55, 5), 1: (0.55, -0.55, 5)}
    )
    assert set(found.rows["shape"].to_pylist()) == {"mesh"}
    found = located((shared / "neutron" / "structure-legacy-dialect.json").read_text())
    assert positions(found) == near({1: (0, 0, -12.064)})
    found = located((shared / "neutron" / "structure-module-dialect.json").read_text())
    assert positions(found) == dict.fromkeys([1, 2, 3, 4], UNPLACED)
    assert "x_pixel_offset has the shape (1, 2), and its ids (1, 4)" in found.note


STREAM = {"module": "f144", "config": {"source": "motor", "topic": "motion"}}


@pytest.mark.parametrize(
    ("children", "named"),
    [
        (
            [
                chain(
                    group(
                        "first",
                        "NXlog",
                        STREAM,
                        dataset("value", 0),
                        transformation_type="rotation",
                        vector=[0, 1, 0],
                    )
                )
            ],
            "the log motor has no value",
        ),
        ([chain(step("first", "translation", [1, 2], [0, 0, 1], "m"))], "2 values"),
        ([chain(step("first", "translation", 1, [0, 0, 1], "furlong"))], "furlong"),
        ([chain(step("first", "translation", 1, [0, 0, 1], "deg"))], "unknown units"),
        ([chain(step("first", "shear", 1, [0, 0, 1], "m"))], "neither a translation nor a rotation"),
        ([chain(step("first", "rotation", 1, [0, 0, 0], "deg"))], "no axis"),
        ([chain(step("first", "translation", 1, None, "m"))], "the vector of"),
        ([chain(step("first", "translation", 1, [0, 0, 1], "m", "first"))], "circle"),
        ([chain(step("first", "translation", 1, [0, 0, 1], "m", "/lost"))], "/lost, which does not exist"),
        ([chain({"type": "link", "name": "first", "target": "first"})], "leads nowhere"),
        ([chain(AHEAD), dataset("z_pixel_offset", [1, 2, 3])], "z_pixel_offset has the shape"),
        ([chain(AHEAD), dataset("z_pixel_offset", [1, None])], "not a number"),
    ],
)
def test_what_cannot_be_placed_is_named_and_costs_only_its_own_bank(children, named):
    found = located(instrument(detector(*children), detector(chain(AHEAD), name="sound", ids=[3, 4])))
    assert positions(found) == near({1: UNPLACED, 2: UNPLACED, 3: (0.1, 0, 1), 4: (0, 0.2, 1)})
    assert "is not placed" in found.note
    assert named in found.note


def test_an_id_that_two_pixels_claim_has_no_position():
    found = located(instrument(detector(chain(AHEAD)), detector(chain(AHEAD), name="other", ids=[2, 3])))
    assert positions(found) == near({1: (0.1, 0, 1), 2: UNPLACED, 3: (0, 0.2, 1)})
    assert "several pixels" in found.note


def test_a_map_gives_spectra_even_without_geometry():
    found = located(spectrum_map=([1, 1, 2], [30, 10, 20]))
    assert found.rows.select(["pixel_id", "spectrum", "x"]).to_pydict() == {
        "pixel_id": [10, 20, 30],
        "spectrum": [1, 2, 1],
        "x": [None] * 3,
    }
    assert "map is ignored" in located(spectrum_map=([1, 2], [10])).note


IDF_POSITIONS = {
    1: (0, 0, -2),
    # Mantid's manual has this location at (10, -8, 0), with its x axis along y.
    **{10 * k: (10, -8 + k / 10, 0) for k in (1, 2, 3)},
    # Facing the origin from (2, 0, 0) takes z to x, and so x to -z.
    **{44 - k: (2, 0, -k / 10) for k in (1, 2, 3)},
    # Half a turn about y mirrors x.
    **{100 + 10 * ix + iy: (0.5 - ix, iy / 4, 5) for ix in range(2) for iy in range(3)},
}


def defined(folder, text, **fields):
    (folder / "TEST_Definition.xml").write_text(text, encoding="utf-8")
    return located(folder=folder, **fields)


@pytest.mark.parametrize("structure", ["", "{}", "not JSON"])
def test_an_idf_places_pixels_when_the_run_brings_none(tmp_path, structure):
    found = defined(tmp_path, IDF, structure=structure)
    assert positions(found) == near(IDF_POSITIONS)
    assert found.origin == "TEST_Definition.xml"
    rows = {
        row["pixel_id"]: (row["component"], row["is_monitor"], row["shape"]) for row in found.rows.to_pylist()
    }
    assert (rows[1], rows[100]) == (("monitor", True, None), ("rear", False, "cylinder"))


def test_an_idf_as_windows_saves_it_or_with_radians_gives_the_same(tmp_path):
    radians = (
        IDF.replace('"degree"', '"radian"')
        .replace('="90"', f'="{math.pi / 2}"')
        .replace('="180"', f'="{math.pi}"')
    )
    assert positions(defined(tmp_path, "\ufeff" + radians.replace("\n", "\r\n"))) == near(IDF_POSITIONS)


def test_a_panel_filled_along_x_numbers_its_rows_by_default_length(tmp_path):
    found = positions(
        defined(tmp_path, IDF.replace('idfillbyfirst="y" idstepbyrow="10"', 'idfillbyfirst="x"'))
    )
    assert {key: at for key, at in found.items() if key >= 100} == near(
        {100 + ix + 2 * iy: (0.5 - ix, iy / 4, 5) for ix in range(2) for iy in range(3)}
    )


def test_the_definition_in_force_at_the_runs_start_is_used(tmp_path):
    (tmp_path / "test_definition_2021.XML").write_text(
        IDF.replace("2000-01-01 ", "2021-01-01T").replace('z="5"', 'z="6"')
    )
    assert positions(defined(tmp_path, IDF))[100][2] == pytest.approx(5)
    assert positions(located(folder=tmp_path, start_ms=1_700_000_000_000))[100][2] == pytest.approx(6)
    assert "is valid on 1970-01-01" in located(folder=tmp_path, start_ms=1).note
    assert "no OTHER_Definition" in located(folder=tmp_path, instrument="OTHER").note
    assert located(ARM, folder=tmp_path).origin == "nexus_structure"
    with pytest.raises(SettingsError, match="not a folder"):
        located(folder=tmp_path / "absent")


PANEL, TUBES = {key for key in IDF_POSITIONS if key >= 100}, {10, 20, 30, 41, 42, 43}
MOTOR = '<parameter name="z"><logfile id="motor"/></parameter>'
LINK = f"<component-link {{}}>{MOTOR}</component-link></instrument>"


@pytest.mark.parametrize(
    ("old", "new", "lost", "named"),
    [
        ('name="rear"/>', f'name="rear">{MOTOR}</location>', PANEL, "the log motor has no value"),
        ("</instrument>", LINK.format('name="rear"'), PANEL, "the log motor has no value"),
        ("</instrument>", LINK.format('name="TEST"'), IDF_POSITIONS, "the log motor has no value"),
        ("</instrument>", LINK.format('name="rear(0,1)"'), IDF_POSITIONS, "moves the part rear(0,1)"),
        ("</instrument>", LINK.format('id="20"'), {20}, "moves the part 20"),
        ('n-elements="3"', 'n-elements="4"', TUBES, "8 pixels for the 6 ids"),
        ('z="5"', 'z="5,0"', PANEL, "needs a number for z"),
    ],
)
def test_an_idf_construct_that_cannot_be_placed_is_named_and_leaves_null(tmp_path, old, new, lost, named):
    found = defined(tmp_path, IDF.replace(old, new))
    assert positions(found) == near(IDF_POSITIONS | dict.fromkeys(lost, UNPLACED))
    assert named in found.note


def nested(levels, body):
    types = "".join(f'<type name="t{n}">{body.format(n + 1)}</type>' for n in range(levels))
    pixel = f'<type name="t{levels}" is="detector"/>'
    return f'<instrument><component type="t0"><location/></component>{types}{pixel}</instrument>'


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (IDF.replace('xpixels="2"', 'xpixels="4000000000"'), "limit of 20,000,000"),
        (IDF.replace('end="30"', 'end="4000000000"'), "limit of 20,000,000"),
        (IDF.replace('n-elements="3"', 'n-elements="19000000"'), "2,000,000 locations"),
        (nested(12, '<component type="t{}"><locations n-elements="10"/></component>'), "limit of"),
        (nested(1, '<component type="t0"><location/></component>'), "contains itself"),
        (IDF.replace("rectangular_detector", 'GridDetector" zpixels="4000000000'), "limit of 20,000,000"),
        (IDF.replace('"meter"', '"inch"'), "not in metres"),
        ('<!DOCTYPE i [<!ENTITY a "aa">]><instrument name="&a;"/>', "not readable XML"),
    ],
    ids=lambda value: value[:24],
)
def test_an_idf_past_a_limit_is_refused_by_name(tmp_path, text, named):
    assert named in defined(tmp_path, text).note


def test_a_structure_past_a_limit_is_refused_by_name(monkeypatch):
    assert "cannot be read" in located('{"children":[' * 100_000).note
    monkeypatch.setattr(model, "MAX_PIXELS", 2)
    assert "more pixels than the limit of 2" in located(ARM).note
