"""The run forms, the words of their mistakes, and the text of summaries. None of it needs a server."""

import re
from html import unescape

import pytest
from markdown_it import MarkdownIt
from prefect.utilities.names import generate_slug
from prefect.utilities.schema_tools.validation import validate

from buslake import flows, forms
from buslake.can.settings import BacklogSettings
from buslake.errors import SettingsError
from buslake.mqtt.settings import IngestSettings, ReplaySettings
from buslake.neutron.settings import CaptureSettings
from buslake.tasks import markdown
from buslake.tasks.run_names import is_made_up, run_name
from tests.can.builders import DEVICE, SPEED_DBC, decode, put, speeds
from tests.support import cli, sql

FIRST = {
    "backlog_to_parquet": ["input", "lake"],
    "new_uploads": ["input", "lake"],
    "trip_summaries": ["input", "lake"],
    "metadata_ingest": ["paths", "lake"],
    "metadata_replay": ["input", "lake"],
    "kafka_capture": ["instrument", "address", "lake"],
}


@pytest.mark.parametrize("name", flows.__all__)
def test_a_form_starts_with_its_input_and_explains_every_field(name):
    flow = getattr(flows, name)
    (model,) = flow.parameters.definitions.values()
    fields = model["properties"]
    first = FIRST.get(name, ["lake"])
    assert sorted(fields, key=lambda key: fields[key]["position"])[: len(first)] == first
    for key, field in fields.items():
        assert field["description"], key
        assert not re.search(r"_|\b(Qos|Tls|Dbc|Idf|Ca|Ids?|Tof|Us)\b", field["title"]), key
        assert {"type": "null"} not in field.get("anyOf", []), key
    assert not re.search(r"Args:|`", flow.description + model["description"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("backlog_to_parquet", BacklogSettings(input="a", lake="b")),
        ("metadata_replay", ReplaySettings(input="a")),
        ("kafka_capture", CaptureSettings(instrument="A", lake="b")),
    ],
)
def test_a_deployment_still_takes_null_for_what_is_optional(name, settings):
    schema = getattr(flows, name).parameters.model_dump_for_openapi()
    given = settings.model_dump(mode="json")
    assert None in given.values()
    assert validate({"settings": given}, schema) == []
    assert validate({"settings": given | {"lake": 5}}, schema)


def test_a_message_names_fields_as_the_form_does_and_leaves_paths_alone():
    assert (
        forms.in_form_words(
            "input: '/a/keep_ids': use max_gap or `qos` (--replay-id), not max_gap.txt or --skip.",
            ReplaySettings,
        )
        == "Trial file: '/a/keep_ids': use “Longest gap (s)” or “QoS” (“Replay ID”), not max_gap.txt or “Skip”."
    )
    said = "the broker's max_gap, for '/old max_gap logs' and \"it's a --rate b\", isn't --skip"
    assert forms.in_form_words(said, ReplaySettings) == (
        "the broker's “Longest gap (s)”, for '/old max_gap logs' and \"it's a --rate b\", isn't “Skip”"
    )


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)> &amp; <!-- a",
        "![a](b) [c](d) *e* _f_ ~~g~~ `h` \\* a|b",
        "# a",
        "1. a",
        "- a",
        "---",
        "> www.example.com http://example.com a@example.com",
        "/a_b" * 30 + "f" * 70,
    ],
)
def test_a_users_text_stays_text_in_a_summary(text):
    html = MarkdownIt().enable(["strikethrough", "table"]).render(markdown.from_lines([text, f"  {text}"]))
    assert re.findall(r"<(\w+)", html) == ["p", "ul", "li"]
    assert not re.search(r"www\.|\w://|\w@", html)
    shown = unescape(re.sub(r"<[^>]*>", "", html))
    assert shown.replace("\u200b", "").split() == text.split() * 2
    assert max(map(len, re.split("[\\s\u200b]", shown))) < 50


def test_made_up_run_names_are_told_from_typed_ones():
    assert [name for _ in range(500) if not is_made_up(name := generate_slug(2))] == []
    assert is_made_up("Licensed-Koolie")
    assert not any(map(is_made_up, ["night-run", "Small-test", "May logs", "truck-7", "mine"]))


@pytest.mark.parametrize("typed", ["Small-Fleet", "brave-otter"])
def test_a_typed_run_name_that_looks_made_up_is_not_lost(typed):
    assert run_name(typed, "backlog of /logs", may_be_typed=True) == f"backlog of /logs ({typed})"
    assert run_name(typed, "backlog of /logs", may_be_typed=False) == "backlog of /logs"


def test_a_path_pasted_with_more_around_it_makes_no_second_lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = put(tmp_path / "input", {"a.dbc": SPEED_DBC, "a.MF4": speeds([1])})
    decode(folder, tmp_path / "lake")
    assert decode(f" {folder}\n", f"{tmp_path}/\u200blake \r\n").logs_unchanged == 1
    assert IngestSettings(paths=["a\n"], lake="b").paths == ["a"]
    assert ReplaySettings(input="a", start="90\n", replay_id=f"{'0' * 32}\n").start == "90"
    for lake, problem in {
        "lake\nother": "more than one line",
        f"'{tmp_path}/lake'": "without quotes",
        "s3:/bucket/lake": "not quite a URL",
        "gs//bucket": "not quite a URL",
    }.items():
        with pytest.raises(SettingsError, match=problem):
            decode(folder, lake)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["input", "lake"]


def test_a_folder_of_logs_is_refused_as_a_new_lake_and_left_untouched(place):
    logs = put(f"{place}/logs", {"a.dbc": SPEED_DBC, f"{DEVICE}/00000001/00000001.MF4": speeds([1])})
    decode(logs, f"{logs}/lake")  # whose Parquet files do not make a lake of the folder above
    for _ in range(2):  # the second would succeed if the first had committed anything
        with pytest.raises(SettingsError, match=r"lake: '.*/logs' holds logs, such as '.*00000001\.MF4'"):
            decode(logs, logs)


def test_a_lake_may_have_logs_put_into_it_later(tmp_path):
    files = {"a.dbc": SPEED_DBC, "a.MF4": speeds([1])}
    (trials := tmp_path / "trials").mkdir()
    (trials / "a.metadata").write_text("{}")
    assert "holds logs" in cli("ingest", trials, trials, status=2).stderr
    assert [path.name for path in trials.iterdir()] == ["a.metadata"]
    decode(put(tmp_path / "input", files), tmp_path / "lake")
    put(tmp_path / "lake", files | {"b.MF4": speeds([2], split=2)})
    decode(tmp_path / "lake", tmp_path / "lake")
    assert sql(tmp_path / "lake", "select Kph from can.can1_speed order by t") == [(1,), (2,)]
