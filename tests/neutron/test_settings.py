"""Settings and Facilities.xml. Nothing here connects to a broker."""

import re
import subprocess
import sys

import pytest

from buslake.errors import SettingsError
from buslake.neutron.kafka.topics import stream_of
from buslake.neutron.settings import CaptureSettings
from buslake.settings import load
from tests.support import ROOT

EXAMPLE = (ROOT / "configs" / "Facilities.xml").read_text()
ODD = """<facilities>
<facility name=" "><instrument name=" "/></facility>
<facility name="A">
  <instrument name="LOKI"><livedata>
    <connection address="127.0.0.1:1" listener="KafkaEventListener"/></livedata></instrument>
  <instrument name="SANS2DTUBES" shortname="SANS2D"/>
  <instrument name="SANS2D"><livedata>
    <connection address="127.0.0.1:9" listener="ISISHistoDataListener"/></livedata></instrument>
  <instrument name="MARI">
    <livedata><connection address="127.0.0.1:9" listener="ISISLiveEventDataListener"/></livedata>
    <livedata><connection address="127.0.0.1:3" listener="KafkaHistoListener"/>
    <topic name="" type="event"/><topic name="x" type="video"/></livedata>
  </instrument>
</facility>
<facility name="B">
  <instrument name="LOKI"><livedata>
    <connection address="127.0.0.1:2" listener="KafkaEventListener"/></livedata></instrument>
  <instrument name="MARI"/>
</facility></facilities>"""


def settings(**flags):
    return load(CaptureSettings, "capture", None, {"lake": "lake", "instrument": "X", **flags})


@pytest.fixture
def stream(tmp_path):
    def find(text, encoding="utf-8", **flags):
        (tmp_path / "Facilities.xml").write_bytes(text.encode(encoding))
        return stream_of(settings(facilities=tmp_path / "Facilities.xml", **flags))

    return find


def test_the_standard_topics_follow_from_the_instrument():
    found = stream_of(settings(address="127.0.0.1:1"))
    assert {"X_choppers", "X_monitors", "X_runLog", "X_detSpecMap", "X_vetoConfig"} < set(found.names)
    assert found.required == {"X_runInfo": "run", "X_events": "event", "X_sampleEnv": "sample"}


def test_the_example_file_gives_topics_and_flags_override_it(stream):
    found = stream(EXAMPLE, instrument="V20", sample_topics="other", address="127.0.0.1:5")
    assert (found.address, found.listener) == ("127.0.0.1:5", "event")
    assert sorted(set(found.names) - set(found.topics["setup"])) == [
        "V20_beam",
        "V20_discs",
        "V20_front",
        "V20_rear",
        "V20_runInfo",
        "other",
    ]
    found = stream(EXAMPLE, instrument="sans")
    assert (found.instrument, found.listener, found.address) == ("SANS2D", "event", "127.0.0.1:9092")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (EXAMPLE.replace("\n", "\r\n"), "utf-8-sig"),
        (EXAMPLE.replace("UTF-8", "UTF-16"), "utf-16"),
        (EXAMPLE.replace("UTF-8", "ISO-8859-1").replace("EXAMPLE", "Jülich"), "latin-1"),
        ("\n\n" + EXAMPLE.replace('type="event"', 'Type=" Event "').replace("livedata", "LiveData"), "utf-8"),
        (EXAMPLE.replace("<facilities>", '<facilities xmlns="urn:x">'), "utf-8"),
    ],
    ids=range(5),
)
def test_a_facilities_file_as_people_save_it_gives_the_same_stream(stream, text, encoding):
    assert stream(text, encoding, instrument="V20") == stream(EXAMPLE, instrument="V20")


def test_the_oddities_of_mantids_own_file_are_resolved_or_named(stream):
    found = stream(ODD, instrument="MARI")
    assert (found.address, found.listener, found.accumulation, len(found.notices)) == (
        "127.0.0.1:3",
        "histo",
        "replace",
        2,
    )
    assert stream(ODD, instrument="SANS2D", address="127.0.0.1:4").instrument == "SANS2D"
    assert stream(ODD, instrument="LOKI", facility="b").address == "127.0.0.1:2"
    for text, instrument, message in [
        (ODD, "LOKI", "may be LOKI at A, LOKI at B"),
        (ODD, "SANS2D", "no usable Kafka connection for SANS2D"),
        (ODD, "ZOOM", "lists no instrument ZOOM"),
        (ODD[:-5], "MARI", "not readable XML: .* line"),
        (ODD + " " * (16 << 20), "MARI", "over the limit of 16 MiB"),
    ]:
        with pytest.raises(SettingsError, match=message):
            stream(text, instrument=instrument)


@pytest.mark.parametrize(
    "text", ["2025-03-01T14:30:00", "2025-03-01 14:30", "2025-03-01t14:30:00z", "20250301T153000+01"]
)
def test_a_start_time_is_utc_unless_it_says_otherwise(text):
    assert settings(start_from=text).start_time.timestamp() == 1740839400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"start_from": "01/03/2025"}, "a time like 2025-03-01"),
        ({"start_from": "1740839400"}, "a time like 2025-03-01"),
        ({"kafka": {"sasl.password": "hunter2"}}, "sasl.password is a secret"),
        ({"kafka_secrets": {"sasl.password": "hunter2"}}, "kafka_secrets"),
        ({"kafka": {"auto.offset.reset": "latest"}}, "cannot be set"),
        ({"kafka": {"sasl.kerberos.kinit.cmd": "true"}}, "cannot be set"),
        ({"event_topics": ["^.*"]}, "event_topics"),
        ({"update_every": float("nan")}, "update_every"),
    ],
)
def test_a_bad_setting_is_named_without_its_value(flags, message):
    with pytest.raises(SettingsError, match=re.escape(message)) as refusal:
        settings(**flags)
    assert "hunter2" not in str(refusal.value)


def test_the_views_and_the_command_load_no_heavy_library():
    code = "import sys, buslake.neutron.sql.views, buslake.cli.neutron; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "buslake.neutron.sql.queries" in loaded
    assert not {"numpy", "pyarrow", "pydantic", "confluent_kafka"} & set(loaded)
