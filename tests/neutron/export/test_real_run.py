"""A real run of SANS2D, from Kafka through the lake and a NeXus file into scipp."""

import csv

import h5py
import numpy as np
import pytest
import scipp as sc

from buslake.demo import neutron_wire as wire
from tests.neutron.beamline import Beamline, ms, ns
from tests.neutron.export.reading import all_events, detectors, export, in_q, load, positions_in, series

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MONITORS = np.arange(1, 9)
PANEL = (1000 * np.arange(192)[:, None] + np.arange(192)).ravel()
DETECTORS = np.concatenate([MONITORS, 1_000_000 + PANEL, 2_000_000 + PANEL])
"""By spectrum, from 1."""
STARTS = {"as recorded": 0, "folded": 100}


@pytest.fixture(scope="module")
def recorded(shared):
    with h5py.File(shared / "neutron" / "SANS_test_reduced.hdf5") as file:
        data = {name: values[()] for name, values in file["raw_data_1/detector_1_events"].items()}
        data["charge"] = file["raw_data_1/framelog/proton_charge/value"][()]
    data["tof_ns"] = (data["event_time_offset"].astype(float) * 1000).round().astype(np.int64)
    data["pulse_ns"] = (data["event_time_zero"] * 1e9).astype(np.int64)
    data["edges"] = np.append(data["event_index"], len(data["tof_ns"])).astype(np.int64)
    # The run is of larger detectors than the IDF's. One copy has its spectra folded onto those, and one has not.
    data["as recorded"] = data["event_id"].astype(np.int64)
    data["folded"] = (data["as recorded"] - 9) % (2 * len(PANEL)) + 9
    return data


@pytest.fixture(scope="module")
def sans(kafka, shared, recorded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sans")
    beamline = Beamline(kafka, folder / "lake")
    idf = (shared / "neutron" / "idf" / "SANS2D_Definition.xml").read_text()
    (folder / f"{beamline.name}_Definition.xml").write_text(idf.replace("2014-02-01", "2100-01-01"))
    for name, at in STARTS.items():
        beamline.start(name, at, spectrum_map=(np.arange(len(DETECTORS)) + 1, DETECTORS))
        payloads = []
        for frame, (first, stop) in enumerate(zip(recorded["edges"], recorded["edges"][1:], strict=False)):
            pulse_ns, hits = ns(at) + recorded["pulse_ns"][frame], slice(first, stop)
            payloads.append(wire.pu00("beam", frame, pulse_ns, 0, recorded["charge"][frame]))
            payloads.append(
                wire.ev44("sans", frame, [pulse_ns], [0], recorded["tof_ns"][hits], recorded[name][hits])
            )
        for partition in range(3):
            beamline.send("events", *payloads[partition::3], partition=partition, sent=at)
        beamline.send("runInfo", wire.run_stop(name, ms(at + 60)), sent=at + 60)
    assert not beamline.capture(idf_folder=str(folder)).failed
    return beamline


@pytest.mark.parametrize("run", STARTS)
def test_scipp_finds_every_event_and_position_and_our_counts_per_q(sans, recorded, shared, tmp_path, run):
    said = export(sans.lake, run, tmp_path / "sans.nxs")
    entry = load(tmp_path / "sans.nxs")
    times = ns(STARTS[run]) + recorded["pulse_ns"]
    sent = np.repeat(times, np.diff(recorded["edges"])), recorded["tof_ns"], recorded[run]
    assert all_events(entry) == sorted(zip(*(column.tolist() for column in sent), strict=True))
    assert series(entry["framelog"]["proton_charge"]) == list(
        zip(times, recorded["charge"].tolist(), strict=True)
    )
    assert sc.isclose(
        entry["proton_charge"], sc.scalar(recorded["charge"].sum(dtype=float), unit="uAh")
    ).value

    banks = detectors(entry)
    is_placed = recorded[run] <= len(DETECTORS)
    if run == "as recorded":
        assert f"({(~is_placed).sum():,} events)" in said
        assert banks.pop("unplaced").bins.size().sum().value == (~is_placed).sum() > 0
    assert set(banks) == {"front_detector", "rear_detector"}
    found = positions_in(banks["front_detector"]) | positions_in(banks["rear_detector"])
    ours = sans.sql(
        f"SELECT spectrum, [x, y, z] FROM neutron.pixels WHERE run_name = '{run}' AND NOT is_monitor"
    )
    assert found == dict(ours)
    monitors = (group for group in entry["instrument"].values() if isinstance(group, sc.DataGroup))
    found |= {int(g["detector_id"]): g["position"].values for g in monitors if "detector_id" in g}
    with (shared / "neutron" / "idf" / "SANS2D-positions.csv").open() as file:
        for row in csv.DictReader(file):
            (place,) = np.flatnonzero(int(row["pixel_id"]) == DETECTORS)
            assert found[place + 1] == pytest.approx([float(row[axis]) for axis in "xyz"], abs=1e-8)

    step, count = 0.01, 200
    edges = sc.arange("Q", count + 1, unit="1/angstrom") * step
    theirs = sum(in_q(entry, bank).bins.concat().hist(Q=edges).values for bank in banks.values())
    in_sql = sans.sql(
        f"SELECT floor(q / {step})::INTEGER AS bin, count(*) FROM neutron.converted_events "
        f"WHERE run_name = '{run}' AND q < {step * count} GROUP BY bin"
    )
    assert dict(in_sql) == {number: counts for number, counts in enumerate(theirs) if counts}
    assert theirs.sum() > 0.95 * is_placed.sum()


def test_mantid_gets_the_definition_with_the_map_from_spectra_to_its_detectors(sans, tmp_path):
    export(sans.lake, "folded", tmp_path / "sans.nxs")
    with h5py.File(tmp_path / "sans.nxs") as file:
        idf = (sans.lake.parent / f"{sans.name}_Definition.xml").read_text()
        assert file["entry/instrument/instrument_xml/data"].asstr()[()] == idf
        assert file["entry/isis_vms_compat/UDET"][()].tolist() == DETECTORS.tolist()
        assert file["entry/isis_vms_compat/SPEC"][()].tolist() == list(range(1, len(DETECTORS) + 1))
