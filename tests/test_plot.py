"""`buslake plot`."""

from matplotlib.image import imread

from buslake.demo import fleet_tour
from buslake.jobs import backlog
from buslake.jobs.runner import Runner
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
