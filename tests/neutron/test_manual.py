"""The manual and the demo, on the mock cluster, which needs no Java."""

import re
import shlex
from collections import defaultdict

import pyarrow.dataset
import pytest

from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_tour import demo_stream, mock_cluster, tour
from buslake.jobs import capture
from buslake.jobs.runner import Runner
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, files_of
from buslake.neutron.settings import CaptureSettings
from buslake.settings import load
from tests.neutron.beamline import events, ms
from tests.neutron.manual import BY_TEMPERATURE, CAPTURING, IMAGE, PER_CHARGE, TABLES, blocks
from tests.support import cli, sql


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    """The lake that the manual's commands make, and what they print."""
    folder = tmp_path_factory.mktemp("manual")
    with demo_stream() as (address, _):
        lines = blocks(CAPTURING, "sh")[0].replace("127.0.0.1:9092", address).splitlines()
        return folder / "lake", [cli(*shlex.split(line)[1:], cwd=folder).stdout for line in lines]


def test_the_manuals_commands_and_queries_give_the_generated_runs_numbers(documented):
    lake, printed = documented
    assert "204,000 events" in printed[0]
    assert re.search(r"1001\W+204000", printed[1])
    charge, by_temperature, image = (sql(lake, query) for query in (PER_CHARGE, BY_TEMPERATURE, IMAGE))
    assert charge == [("1001", pytest.approx(1000 / 0.0011, rel=0.01))]
    assert by_temperature[:2] == [(290, 9000), (290.5, 10_000)]
    assert sum(counts for *_, counts in image) == 200_000


def test_the_manual_names_real_columns_and_every_setting(documented, tmp_path):
    for table, _, columns in re.findall(
        r"^\| `(\w+)` \| (.*?) \| (.*) \|$", TABLES.split("## Tables")[1].split("## Queries")[0], re.M
    ):
        real = {name for name, *_ in sql(documented[0], f"DESCRIBE neutron.{table}")}
        assert set(re.findall(r"`(\w+)`", columns)) - {"logs"} <= real
    keys = re.findall(r"^\| (`.*?`) \|", CAPTURING.split("## Settings")[1], re.M)
    assert set(re.findall(r"\w+", " ".join(keys))) == CaptureSettings.model_fields.keys() - {"lake"}
    (tmp_path / "settings.toml").write_text(blocks(CAPTURING, "toml")[0])
    settings = load(CaptureSettings, "capture", str(tmp_path / "settings.toml"), {"lake": "lake"})
    assert settings.kafka_secrets == {"sasl.password": "env:KAFKA_PASSWORD"}


def test_a_plain_reader_finds_the_rows_that_sql_shows(documented):
    folders = list((documented[0] / "neutron").iterdir())
    assert len(folders) == 8
    for folder in folders:
        listed = pyarrow.dataset.dataset(folder).count_rows()
        assert sql(documented[0], f"SELECT count(*) FROM neutron.{folder.name}") == [(listed,)]


def test_start_of_run_works_on_a_broker_that_cannot_look_up_times(tmp_path):
    with mock_cluster() as (address, producer):
        for at in (-50, 1, 2):
            producer.produce("X_events", events(at, at), partition=0, timestamp=ms(at))
        producer.produce("X_sampleEnv", wire.f144("slit", 1, 2.0), timestamp=ms(-60))
        producer.produce("X_runInfo", wire.pl72("1", ms(0)))
        producer.flush()
        cli(
            "capture",
            tmp_path,
            "--instrument=X",
            "--address",
            address,
            "--from=start-of-run",
            "--until-caught-up",
        )
    assert sql(tmp_path, "SELECT pixel_id FROM neutron.events ORDER BY 1") == [(1,), (2,)]
    assert sql(tmp_path, "SELECT run_name, value FROM neutron.run_logs") == [("1", 2)]


def test_the_tour_answers_the_same_on_a_new_cluster_and_after_its_files_are_merged(tmp_path):
    summaries = []

    def run(flow, settings):
        summaries.append(capture.run(settings, Runner()))

    (_, runs), (_, angles) = tour(tmp_path, str(tmp_path), run)
    assert sql(tmp_path, runs) == [("1001", 200, 200_000, pytest.approx(0.22, abs=0.002))]
    assert max(sql(tmp_path, angles), key=lambda row: row[1])[0] == 4  # a ring of 0.3 m at 4 m
    tour(tmp_path, str(tmp_path), run)
    assert [summary.failed for summary in summaries] == [False, True]
    assert [summary.events for summary in summaries] == [204_000] * 2

    def answers():
        views = ("runs", "pulses", "run_logs", "choppers", "pixels", "spectra", "workspaces", "gaps")
        return [sql(tmp_path, f"SELECT count(*), sum(hash(v)) FROM neutron.{view} v") for view in views]

    before, files = answers(), len(list(tmp_path.rglob("*.parquet")))
    with Lake(str(tmp_path)).transaction("compact") as transaction:
        for table in transaction.snapshot.names(FILES):
            by_schema = defaultdict(dict)
            for key, file in transaction.snapshot.items(files_of(table)).items():
                by_schema[file.schema][key] = file
            for alike in by_schema.values():
                transaction.merge(table, alike)
        transaction.commit()
    assert len(list(tmp_path.rglob("*.parquet"))) < files
    assert answers() == before
