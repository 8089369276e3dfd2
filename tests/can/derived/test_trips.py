"""Trip summaries, against a plain loop over the rows that were sent."""

import itertools
import statistics
from datetime import UTC, datetime, timedelta

from buslake.can.settings import TripSettings
from buslake.jobs import trips
from buslake.jobs.runner import Runner
from tests.can.builders import DEVICE, at, decode, log, put
from tests.can.rules import AGGREGATIONS, DBC, START, heats, trip_rules
from tests.support import cli, sql


def test_trips_match_row_by_row_aggregation_and_are_not_cut_at_midnight(decoded):
    lake, said, *_ = decoded
    runs = [[said["Oil"][0]]]
    for sample in said["Oil"][1:]:
        runs += [[]] if sample[0] - runs[-1][-1][0] > timedelta(minutes=1) else []
        runs[-1].append(sample)
    expected = []
    for run in (run for run in runs if run[-1][0] - run[0][0] >= timedelta(seconds=30)):
        values = [value for _, value in run]
        present = [value for value in values if value is not None]
        steps = [b - a for a, b in itertools.pairwise(values) if None not in (a, b)]
        results = [
            min(present),
            max(present),
            statistics.fmean(present),
            statistics.median(present),
            sum(present),
            values[0],
            values[-1],
        ]
        results += [sum(steps), sum(s for s in steps if s > 0), sum(s for s in steps if s < 0)]
        start, end = run[0][0], run[-1][0]
        trip = (
            len(present),
            (end - start).total_seconds(),
            start,
            end,
            f"{DEVICE}_{start:%Y%m%dT%H%M%S.%f}",
            "vans",
            f"{start:%Y/%m/%d}",
        )
        expected += [
            (DEVICE, "CAN1_Oil", "Heat", name, result, *trip)
            for name, result in zip(AGGREGATIONS, results, strict=True)
        ]
    assert set(sql(lake, "from tbl_aggregations_tripsummary")) == set(expected)
    assert len(sql(lake, "from tbl_aggregations_tripsummary")) == len(expected)


def test_one_trip_can_last_for_days(folder, lake):
    frames = [(seconds, 1, [1]) for seconds in range(0, 2 * 86400, 50)]
    decode(
        put(folder, {"a.dbc": DBC, "aggregations.json": trip_rules(), "a.MF4": log(frames, start=START)}),
        lake,
    )
    found = sql(
        lake,
        "select TripStart, TripEnd, SignalValue from tbl_aggregations_tripsummary where Aggregation = 'sum'",
    )
    assert found == [(START, at(frames[-1][0], START), len(frames))]


def test_trips_for_one_device_leave_the_others_alone(folder, lake):
    decode(
        put(folder, {"a.dbc": DBC, "a.MF4": heats([1] * 5), "b.MF4": heats([2] * 5, device="11111111")}), lake
    )
    for device in (DEVICE, "11111111", DEVICE):
        cli("trips", put(folder, {"aggregations.json": trip_rules([device], "2024/5/1")}), lake)
    sums = (
        "select DeviceID, SignalValue from tbl_aggregations_tripsummary where Aggregation = 'sum' order by 1"
    )
    assert sql(lake, sums) == [("11111111", 10), (DEVICE, 5)]


def test_previous_day_means_yesterday_in_utc(folder, lake):
    noon = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0, tzinfo=None)
    logs = {
        f"{days}.MF4": log([(s, 1, [days]) for s in (0, 40)], start=noon - timedelta(days)) for days in (1, 2)
    }
    decode(put(folder, logs | {"a.dbc": DBC}), lake)
    rules = trip_rules()
    rules["config"]["date"] = {"mode": "previous_day", "start_date": "", "end_date": ""}
    assert (
        trips.run(TripSettings(input=put(folder, {"aggregations.json": rules}), lake=lake), Runner()).trips
        == 1
    )
    assert sql(lake, "select distinct TripStart from tbl_aggregations_tripsummary") == [
        (noon - timedelta(1),)
    ]
