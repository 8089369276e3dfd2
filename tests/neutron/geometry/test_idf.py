"""The rarer constructs of Mantid's instrument definitions, against values worked out by hand and real files."""

import json
import math

import numpy as np
import pytest

from buslake.errors import BadInputError
from buslake.neutron.geometry.idf_parameters import evaluate
from buslake.neutron.geometry.motors import reading_of
from buslake.neutron.records import Motor, MotorReading
from tests.neutron.samples import IDF, located, positions


def near(expected):
    return {key: pytest.approx(value, abs=1e-9) for key, value in expected.items()}


@pytest.fixture
def placed(tmp_path):
    """Gives the positions in a definition, which has the type `pixel` and the list `ids` from 1."""

    def place(body, count=1, defaults="", **fields):
        (tmp_path / "TEST_Definition.xml").write_text(
            f'<instrument name="TEST"><defaults>{defaults}</defaults>{body}<type name="pixel" is="detector"/>'
            f'<idlist idname="ids" start="1" end="{count}"/></instrument>'
        )
        found = located(folder=tmp_path, **fields)
        assert found.note is None
        return positions(found)

    return place


def bank(locations, pixels='<location x="1"/>'):
    return (
        f'<component type="bank" idlist="ids">{locations}</component>'
        f'<type name="bank"><component type="pixel">{pixels}</component></type>'
    )


def fixed(**values):
    return "".join(
        f'<parameter name="{name.replace("_", "-")}"><value val="{value}"/></parameter>'
        for name, value in values.items()
    )


@pytest.mark.parametrize(
    ("name", "file", "pixels"),
    [("ENGINX", "ENGIN-X", 2502), ("GEM", "GEM", 6481), ("SANS2D", "SANS2D", 73736)],
)
def test_real_definitions_give_the_reference_positions(shared, name, file, pixels):
    folder = shared / "neutron" / "idf"
    found = located(folder=folder, instrument=name, start_ms=1_300_000_000_000)
    assert (found.note, found.rows.num_rows, found.rows["x"].null_count) == (None, pixels, 0)
    expected = np.loadtxt(folder / f"{file}-positions.csv", delimiter=",", skiprows=1)
    every = positions(found)
    assert np.array([every[pixel] for pixel in expected[:, 0]]) == pytest.approx(expected[:, 1:4], abs=1e-9)


def test_a_real_reflectometer_follows_its_logs(shared):
    values = {"PD1H": 99, "Theta": 2.3}
    readings = [MotorReading(Motor(name, statistic="last_value"), value) for name, value in values.items()]
    found = located(folder=shared / "neutron" / "idf", instrument="INTER", readings=readings)
    assert (found.note, found.rows["x"].null_count) == (None, 0)
    height = 3.2 * math.tan(2.3 * 0.0174533) - 46 * 0.0012
    assert {pixel: positions(found)[pixel] for pixel in (4, 2003)} == near(
        {4: (0, 0.3, 19.7), 2003: (0, height + 0.0024, 20.2)}
    )


def test_delta_offsets_add_to_the_radius_and_angles_of_the_parent(placed):
    body = bank('<location r="2" t="30"/>', '<location r="1" t="60"/><location x="1"/>')
    found = placed(body, 2, '<offsets spherical="delta"/>')
    assert found == near({1: (3, 0, 0), 2: (2, 0, math.sqrt(3))})


def test_of_steps_side_by_side_the_one_that_mantid_takes_counts(placed):
    turns = '<rot val="90"/><rot val="45"/>'
    found = placed(bank(f'<location>{turns}</location><location>{turns}<trans z="2"/></location>'), 2)
    assert found == near({1: (0, 1, 0), 2: (1, 0, 2)})


def test_an_excluded_part_takes_no_id(placed):
    locations = '<location><exclude sub-part="a"/></location><location z="1"/>'
    found = placed(bank(locations, '<location name="a" x="1"/><location name="b" x="2"/>'), 3)
    assert found == near({1: (2, 0, 0), 2: (1, 0, 1), 3: (2, 0, 1)})


def test_a_type_with_components_is_an_assembly_whatever_it_calls_itself(placed):
    body = bank('<location z="2"/>').replace('name="bank"', 'name="bank" is="monitor"')
    assert placed(body) == near({1: (1, 0, 2)})
    one_shape = body.replace("</type>", "<combine-components-into-one-shape/></type>")
    assert placed(one_shape) == near({1: (0, 0, 2)})


def test_one_list_runs_on_through_the_components_that_name_it(placed):
    body = (
        '<component type="bank"><location/><location z="1"/></component><type name="bank">'
        '<component type="pixel" idlist="ids"><location x="1"/></component>'
        '<component type="pixel" idlist="ids"><location x="2"/></component></type>'
    )
    assert placed(body, 4) == near({1: (1, 0, 0), 2: (2, 0, 0), 3: (1, 0, 1), 4: (2, 0, 1)})


def test_neutronic_positions_count_where_the_definition_asks_for_them(placed):
    pixels = '<location x="1"><neutronic x="2"/></location><location x="3"/>'
    body = bank('<location z="1" rot="90"><neutronic z="5" rot="90"/></location>', pixels)
    assert placed(body, 2) == near({1: (0, 1, 1), 2: (0, 3, 1)})
    assert placed(body, 2, "<indirect-neutronic-positions/>") == near({1: (-2, 0, 5), 2: (-3, 0, 5)})


def test_a_bank_that_points_at_what_it_faces_gets_half_a_turn_about_z(placed):
    assert placed(bank('<location r="2" t="180"><facing z="0"/></location>')) == near({1: (-1, 0, -2)})


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"y": 2}, (0, 3, 5)),
        ({"r_position": 2, "t_position": 90}, (2, 1, 0)),
        ({"roty": 90}, (0, 0, 4)),  # in place of the location's own turn
        ({"rotz": 90, "rotx": 90}, (0, 0, 6)),  # z acts first
    ],
)
def test_parameters_replace_what_a_location_says(placed, parameters, expected):
    assert placed(bank(f'<location z="5" rot="90">{fixed(**parameters)}</location>')) == near({1: expected})


def test_a_dated_parameter_has_the_value_of_the_runs_day(placed):
    values = '<value val="1"/><value val="2" valid-from="2021-01-01T00:00:00"/>'
    body = bank(f'<location><parameter name="z">{values}</parameter></location>')
    assert [placed(body, start_ms=at)[1][2] for at in (1_600_000_000_000, 1_700_000_000_000)] == [1, 2]


def test_a_link_moves_what_its_name_or_path_leads_to(placed):
    body = bank('<location name="near"/><location name="far" z="1"/>', '<location name="a" x="1"/>')
    links = {"a": fixed(y=2), "TEST/far/a": fixed(x=7), "slit": fixed(z=9)}
    body += "".join(
        f'<component-link name="{name}">{inner}</component-link>' for name, inner in links.items()
    )
    assert placed(body, 2) == near({1: (1, 2, 0), 2: (7, 2, 1)})


def test_a_grid_is_numbered_in_its_fill_order(placed):
    body = (
        '<component type="grid" idstart="10" idfillorder="zxy"><location/></component>'
        '<type name="grid" is="GridDetector" type="pixel" xpixels="2" xstart="1" xstep="1"'
        ' ypixels="2" ystep="10" zpixels="3" zstep="100"/>'
    )
    cells = np.ndindex(2, 2, 3)
    assert placed(body) == near({10 + z + 3 * x + 6 * y: (1 + x, 10 * y, 100 * z) for x, y, z in cells})


def test_a_structured_detector_has_a_pixel_in_the_middle_of_each_cell(placed):
    corners = [(0, 0), (2, 0), (4, 0), (0, 1), (4, 1), (8, 3)]
    vertices = "".join(f'<vertex x="{x}" y="{y}"/>' for x, y in corners)
    body = (
        '<component type="fan" idstart="5" idfillbyfirst="x"><location z="3"/></component>'
        f'<type name="fan" is="StructuredDetector" type="pixel" xpixels="2" ypixels="1">{vertices}</type>'
    )
    assert placed(body) == near({5: (1.5, 0.5, 3), 6: (4.5, 1, 3)})


def test_source_sample_and_monitors_are_found_inside_assemblies(tmp_path):
    stage = (
        '<component type="stage"><location z="2"/></component><type name="can" is="SamplePos"/>'
        '<type name="stage"><component type="can"><location z="1"/></component></type></instrument>'
    )
    (tmp_path / "TEST_Definition.xml").write_text(IDF.replace("</instrument>", stage))
    components = json.loads(located(folder=tmp_path).components)["components"]
    assert [(c["kind"], c["name"], c["z"], c["flight_path"], c["pixel_id"]) for c in components] == [
        ("source", "moderator", -10, 0, None),
        ("sample", "can", 3, 13, None),
        ("monitor", "monitor", -2, 8, 1),
    ]


def test_a_short_name_finds_its_definition(tmp_path):
    (tmp_path / "POWGEN_Definition.xml").write_text(IDF.replace('name="TEST"', 'name="PG3"'))
    (tmp_path / "NOMAD_Definition.xml").write_text(IDF)
    assert located(folder=tmp_path, instrument="pg3").origin == "POWGEN_Definition.xml"
    assert located(folder=tmp_path, instrument="NOM").origin is None
    (tmp_path / "Facilities.xml").write_text(
        '<facilities><instrument name="NOMAD" shortname="NOM"/></facilities>'
    )
    assert located(folder=tmp_path, instrument="NOM").origin == "NOMAD_Definition.xml"
    (tmp_path / "NOM_Definition.xml").write_text(IDF)
    assert located(folder=tmp_path, instrument="NOM").origin == "NOM_Definition.xml"


def test_an_equation_is_arithmetic_and_nothing_else():
    assert evaluate("-value^2 + rint(value*1.26)/10 + cos(_pi)", 2) == pytest.approx(-4.7)
    for equation in (
        "__import__('os').getpid()",
        "value.real",
        "9^9^9^9",
        "1/(value-2)",
        "value+",
        "1+" * 300,
    ):
        with pytest.raises(BadInputError, match="equation"):
            evaluate(equation, 2)


@pytest.mark.parametrize(
    ("statistic", "expected"),
    [("first_value", 2), ("last_value", 4), ("minimum", 2), ("maximum", 8), ("median", 4), ("mean", 3.6)],
)
def test_a_log_that_moves_gives_its_statistic_once_the_run_has_ended(statistic, expected):
    log = Motor("m", statistic=statistic), np.array([0, 5, 14, 15, 20]), np.array([1.0, 2, 8, 4, 9])
    assert reading_of(*log, start_ns=10, end_ns=None) == MotorReading(log[0], 2, moves=True)
    assert reading_of(*log, start_ns=10, end_ns=20) == MotorReading(log[0], expected, moves=True)
