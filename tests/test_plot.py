"""`buslake plot`."""

from datetime import timedelta

from matplotlib.image import imread

from buslake.demo import fleet_tour
from buslake.jobs import backlog
from buslake.jobs.runner import Runner
from buslake.lake.lake import Lake
from tests.lake.sql.test_pruning import ONE, START, write
from tests.support import cli


def test_plot_draws_lines_tracks_and_counts(tmp_path):
    lake = tmp_path / "lake"
    fleet_tour.tour(tmp_path, str(lake), lambda _, settings: backlog.run(settings, Runner()))
    for query in (
        "select t, EngineSpeed, device from can.can1_eec1_s00",
        "select Latitude, Longitude, device from can.can2_gnsspos order by t",
        "select EngineSpeed as x, EngineTorque as y from can.can1_eec1_s00",
    ):
        cli("plot", lake, query, "-o", tmp_path / "a.png", "--title", "$a_$")
        pixels = imread(tmp_path / "a.png")[..., :3]
        assert (pixels.max(axis=2) - pixels.min(axis=2) > 0.2).mean() > 0.005, "nothing was drawn in colour"
    assert (
        "needs rows"
        in cli("plot", lake, "select 1, 2 where false", "-o", tmp_path / "a.png", status=2).stderr
    )


def test_a_zoned_time_spares_the_files_of_other_days(tmp_path):
    with Lake(str(tmp_path)).transaction("test") as transaction:
        for day in range(2):
            write(transaction, "11111111", [START + timedelta(days=day)], v=[1.0])
        transaction.commit()
    min(tmp_path.rglob("part*")).unlink()  # a query that opens it fails
    query = f"select t, v from {ONE} where t > timestamptz '2026-03-20 12:00+01'"
    cli("plot", tmp_path, query, "-o", tmp_path / "a.svg")
    assert "<svg" in (tmp_path / "a.svg").read_text()
