"""Forgetting and restoring the tables of alarms, units, masks, maps and images, on Apache Kafka."""

import shutil

from buslake.demo import neutron_wire as wire
from buslake.neutron import tables
from tests.lake.upkeep.jobs import all_values, forget, repair
from tests.neutron.beamline import events, ns
from tests.neutron.schemas.messages import frame, one_of_each

NAMES = [table.name for table in (*tables.STANDING, tables.IMAGES, tables.HISTOGRAM_MESSAGES, tables.LOGS)]


def test_they_are_restored_and_forgotten_but_for_what_a_later_run_goes_by(beamline):
    def held():
        return {name: beamline.sql(f"SELECT t::VARCHAR FROM neutron.{name} t ORDER BY 1") for name in NAMES}

    def later_run():
        return [
            beamline.sql(f"SELECT {columns} WHERE run_name = 'kept' ORDER BY ALL")
            for columns in (
                "alarm_severity, unit FROM neutron.logs",
                "vetoed FROM neutron.events",
                "pixel_id, spectrum FROM neutron.pixels",
            )
        ]

    beamline.start("old", 0)
    for at in (1, 2):
        beamline.send("sampleEnv", *one_of_each(at), sent=at)
    beamline.start("kept", 100)
    beamline.send("sampleEnv", wire.f144("heat", ns(101), 1.0))
    beamline.send("events", events(101, 1), frame(101, vetos=1))
    beamline.capture(grace=0)
    whole = held()
    assert all(len(rows) >= 2 for rows in whole.values())

    for name in NAMES:
        shutil.rmtree(beamline.lake / "neutron" / name)
    assert not repair(beamline.lake).beyond_restoring
    assert not beamline.capture(grace=0).failed
    assert held() == whole

    forget(beamline.lake, run="old")
    assert {name: len(rows) for name, rows in held().items() if rows} == dict.fromkeys(
        ("alarms", "log_units", "veto_masks", "spectrum_maps", "logs"), 1
    )
    assert later_run() == [[("INVALID", "K")], [(False,)], [(11, 1), (12, 1)]]
    assert forget(beamline.lake, table="neutron.veto_masks", before="2024-01-01").rows == {
        "neutron/veto_masks": 1
    }
    forget(beamline.lake, input=f"kafka:{beamline.name}/event")
    assert all_values(beamline.lake) == "[]"
