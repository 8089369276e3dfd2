"""Events, custom messages and trips, against plain loops over the rows that were sent."""

import itertools
import math
import random
import statistics
import struct
from datetime import UTC, datetime, timedelta

import pyarrow.compute as pc
import pytest

from buslake.can.settings import DecodeSettings, TripSettings
from buslake.errors import SettingsError
from buslake.jobs import backlog, trips, uploads
from buslake.jobs.runner import Runner
from tests.can import segments
from tests.can.builders import DEVICE, EXTENDED, J1939, at, decode, log, put, tables_by_listing, tables_by_sql
from tests.support import cli, sql

START = datetime(2024, 5, 1, 23, 50)
DBC = """BO_ 1 Oil: 2 X
 SG_ Heat : 0|8@1+ (1,0) [0|0] "" X
BO_ 2 Pos: 8 X
 SG_ Latitude : 0|32@1- (0.0001,0) [0|0] "" X
 SG_ Longitude : 32|32@1- (0.0001,0) [0|0] "" X
BO_ 3 Odo: 8 X
 SG_ DistanceTrip : 0|32@1+ (1,0) [0|0] "" X
 SG_ Speed : 32|8@1+ (1,0) [0|0] "" X
 SG_ SpeedValid : 40|8@1+ (1,0) [0|0] "" X
"""
AGGREGATIONS = [
    "min",
    "max",
    "avg",
    "median",
    "sum",
    "first",
    "last",
    "delta_sum",
    "delta_sum_pos",
    "delta_sum_neg",
]


def event(name="Hot", **changes):
    return {
        "event_name": name,
        "messages_match_type": "equals",
        "messages_filtered_list": [["CAN1_Oil"]],
        "trigger_signals": ["Heat"],
        "lower_threshold": 5,
        "upper_threshold": 10,
        "rising_as_start": True,
        "exact_match": False,
        "raster": "",
    } | changes


def custom(name, function, messages, raster="", prefix=False):
    kind = "contains" if isinstance(messages, str) else "equals"
    listed = messages if isinstance(messages, str) else [messages]
    keys = (
        "custom_message_name",
        "function",
        "messages_match_type",
        "messages_filtered_list",
        "raster",
        "prefix",
    )
    return dict(zip(keys, (name, function, kind, listed, raster, prefix), strict=True))


def trip_rules(devices=(DEVICE,), first="2024-05-01", last="2024-05-04", signal="Heat"):
    measures = [{"message": "CAN1_Oil", "signal": [signal], "aggregation": AGGREGATIONS}]
    return {
        "config": {
            "date": {"mode": "specific_period", "start_date": first, "end_date": last},
            "trip": {"trip_gap_min": 1, "trip_min_length_min": 0.5},
        },
        "device_clusters": [{"cluster": "vans", "devices": list(devices)}],
        "cluster_details": [
            {
                "clusters": ["vans"],
                "details": {"trip_identifier": {"message": "CAN1_Oil"}, "aggregations": measures},
            }
        ],
    }


EVENTS = [
    event(),
    event("Slow", raster="7s", rising_as_start=False),
    event(
        "Exact", exact_match=True, messages_match_type="contains", messages_filtered_list="Oil", raster="1s"
    ),
]
FENCES = [
    {"id": 7, "name": "Depot", "latitude": 48.1, "longitude": 11.5, "radius": 0.5},
    {"id": 8, "name": "Town", "latitude": 48.1, "longitude": 11.5, "radius": 1.2},
]
RULES = {
    "can1-van.dbc": DBC,
    "can1-transport.dbc": segments.DBC,
    "events.json": {
        "general": {"messages_gps": ["CAN9_GnssPos", "CAN1_Pos"]},
        "events": [
            *EVENTS,
            event(
                "In",
                messages_filtered_list=[["Zone"]],
                trigger_signals=["GeofenceId"],
                lower_threshold=0,
                upper_threshold=7,
            ),
        ],
    },
    "custom-messages.json": [
        custom("Zone", "custom_geofences", ["CAN1_Pos"], "2s"),
        custom("Joined", "resample", ["CAN1_Oil", "CAN1_Odo"], "5s", prefix=True),
        custom("Moved", "delta_distance", ["CAN1_Odo"]),
    ],
    "geofences.json": FENCES,
    "aggregations.json": trip_rules(),
}


def journey(seed):
    """Frames with pauses, over two midnights, and what each message said."""
    rng = random.Random(seed)
    frames, said = [], {"Oil": [], "Pos": [], "Odo": []}
    seconds = distance = 0
    for step in range(700):
        seconds += 172_000 if step == 600 else rng.choice([0.25, 0.5, 1, 2, 4]) + 90 * (rng.random() < 0.01)
        heat, distance = rng.choice([None, *range(16)]), distance + rng.randrange(30)
        place, speed = (
            (481_000 + rng.randrange(-150, 150), 115_000 + rng.randrange(-150, 150)),
            rng.randrange(40),
        )
        for name, identifier, payload, values in rng.sample(
            [
                ("Oil", 1, b"" if heat is None else [heat], heat),
                ("Pos", 2, struct.pack("<ii", *place), (place[0] * 0.0001, place[1] * 0.0001)),
                (
                    "Odo",
                    3,
                    struct.pack("<IBB", distance, speed, step % 5 > 0),
                    (distance, speed, int(step % 5 > 0)),
                ),
            ],
            2,
        ):
            frames.append((seconds, identifier, payload))
            said[name].append((at(seconds, START), values))
        cut = rng.choice([segments.iso_tp, segments.fast_packet, segments.j1939])
        frames += [(seconds + n / 50, *frame) for n, frame in enumerate(cut(rng.randbytes(30)), 1)]
    return frames, said


def split_up(frames, seed, count=8):
    cuts = [0, *sorted(random.Random(seed).sample(range(20, len(frames), 20), count - 1)), len(frames)]
    return {
        f"{DEVICE}/00000001/{split:08d}.MF4": log(frames[first:end], split=split, start=START)
        for split, (first, end) in enumerate(itertools.pairwise(cuts), 1)
    }


def resampled(samples, seconds):
    step, points = timedelta(seconds=seconds), {}
    for (time, value), (following, _) in itertools.pairwise(
        [*samples, (samples[-1][0] + timedelta.resolution, None)]
    ):
        for day in (0, 1):
            midnight = datetime(time.year, time.month, time.day) + timedelta(day)
            for count in range(max(0, (time - midnight) // step), max(0, (time - midnight) // step) + 3):
                point = midnight + count * step
                if time <= point <= time + step and point < following and point.date() == midnight.date():
                    points[point] = value
    return [(time, value) for time, value in sorted(points.items()) if value is not None]


def edges(samples, rule):
    state, found = None, []
    for time, value in samples:
        lower, upper = rule["lower_threshold"], rule["upper_threshold"]
        if value is None:
            continue
        high, low = (
            (value == upper, value == lower) if rule["exact_match"] else (value >= upper, value <= lower)
        )
        if high or low:
            if state is not None and state != high:
                found.append((time, "Start" if high == rule["rising_as_start"] else "Stop", value))
            state = high
    return found


def kilometres(a, b):
    points = [
        (math.cos(p) * math.cos(q), math.cos(p) * math.sin(q), math.sin(p))
        for p, q in (map(math.radians, x) for x in (a, b))
    ]
    return 2 * 6371 * math.asin(math.dist(*points) / 2)


@pytest.fixture(scope="module", params=range(3))
def decoded(request, tmp_path_factory):
    frames, said = journey(request.param)
    folder, logs = tmp_path_factory.mktemp("input"), split_up(frames, request.param)
    lake = tmp_path_factory.mktemp("lake")
    assert not decode(put(folder, RULES | logs), lake).failed
    return lake, said, logs, request.param


def test_events_match_a_row_by_row_state_machine(decoded):
    lake, said, *_ = decoded
    for rule in EVENTS:
        samples = resampled(said["Oil"], int(rule["raster"][:-1])) if rule["raster"] else said["Oil"]
        expected = []
        for time, kind, value in edges(samples, rule):
            fixes = [place for when, place in said["Pos"] if time - timedelta(seconds=10) <= when <= time]
            name = rule["event_name"]
            identity = (name, DEVICE, f"{name}_{DEVICE}_{time:%Y%m%dT%H%M%S}", "CAN1_Oil", "Heat")
            expected.append(
                (
                    time,
                    *identity,
                    kind,
                    int(kind == "Start"),
                    value,
                    *(fixes[-1] if fixes else (None, None)),
                    f"{time:%Y/%m/%d}",
                )
            )
        assert (
            sql(lake, f"from tbl_aggregations_events where EventName = '{rule['event_name']}' order by t")
            == expected
            != []
        )


def test_custom_messages_match_row_by_row_functions(decoded):
    lake, said, *_ = decoded
    zones = [
        (
            time,
            next(
                (
                    f["id"]
                    for f in FENCES
                    if kilometres(place, (f["latitude"], f["longitude"])) <= f["radius"]
                ),
                0,
            ),
        )
        for time, place in resampled(said["Pos"], 2)
    ]
    assert sql(lake, "select t, GeofenceId from can.zone order by t") == zones
    inside = edges(zones, event(lower_threshold=0, upper_threshold=7))
    assert (
        sql(
            lake,
            "select t, EventType, SignalValue from tbl_aggregations_events where EventName = 'In' order by t",
        )
        == inside
    )
    odometer = dict(resampled(said["Odo"], 5))
    joined = [(time, heat, odometer[time][1]) for time, heat in resampled(said["Oil"], 5) if time in odometer]
    assert sql(lake, "select t, CAN1_Oil_Heat, CAN1_Odo_Speed from can.joined order by t") == joined
    moved = [
        (
            time,
            step := now[0] - before[0],
            step if now[2] and now[1] > 20 else None,
            step if now[2] and now[1] <= 20 else None,
        )
        for (_, before), (time, now) in itertools.pairwise(said["Odo"])
    ]
    assert sql(lake, "select * exclude (device, date_created) from can.moved order by t") == moved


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


def test_rows_do_not_depend_on_batches_workers_or_the_order_of_arrival(decoded, tmp_path):
    lake, _, logs, seed = decoded
    expected = tables_by_sql(lake)
    assert sql(lake, "select sum(joined_transfers) > 0, sum(broken_transfers) from meta.sources") == [
        (True, 0)
    ]
    for size, workers in ((1, 4), (3, 1)):
        selection = {"config": {"batch_size": {"min": 1, "max": size}}, "files": [DEVICE]}
        decode(
            put(tmp_path / "all", RULES | logs | {"backlog.json": selection}),
            tmp_path / f"by-{size}",
            workers=workers,
        )
        assert tables_by_sql(tmp_path / f"by-{size}") == expected
    put(tmp_path / "drip", RULES)
    for key in random.Random(seed).sample(sorted(logs), len(logs)):
        decode(put(tmp_path / "drip", {key: logs[key][:-500]}), tmp_path / "one-by-one")
        decode(put(tmp_path / "drip", {key: logs[key]}), tmp_path / "one-by-one")
    assert tables_by_sql(tmp_path / "one-by-one") == tables_by_listing(tmp_path / "one-by-one") == expected


def heats(values, start=0, **header):
    return log([(start + 20 * n, 1, [value]) for n, value in enumerate(values)], **{"start": START} | header)


def test_the_vendors_worked_examples_hold(folder, lake):
    frames = [(seconds, 1, [n]) for n, seconds in enumerate([0.3, 0.7, 1.2, 5.0, 8.5], 1)]
    files = {
        "a.dbc": DBC,
        "a.MF4": log(frames),
        "b.MF4": heats([12, 7, 3, 7, 11, 7, 12, 4], device="11111111"),
    }
    files |= {
        "events.json": {"events": [event()]},
        "custom-messages.json": [custom("Even", "resample", ["CAN1_Oil"], "1S")],
    }
    decode(put(folder, files), lake)
    assert sql(lake, f"select t, Heat from tbl_{DEVICE}_even") == [
        (at(1), 2),
        (at(2), 3),
        (at(5), 4),
        (at(6), 4),
    ]
    assert sql(lake, "select EventType, SignalValue from tbl_aggregations_events") == [
        ("Stop", 3),
        ("Start", 11),
        ("Stop", 4),
    ]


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


def test_a_changed_control_file_or_dbc_is_applied_to_old_days(folder, lake):
    decode(put(folder, {"a.dbc": DBC, "a.MF4": heats([0, 12, 0])}), lake)
    values = "select SignalValue from tbl_aggregations_events order by t"
    assert decode(put(folder, {"events.json": {"events": [event()]}}), lake).logs_decoded == 0
    assert sql(lake, values) == [(12,), (0,)]
    assert decode(folder, lake).derived == {}
    decode(put(folder, {"a.dbc": DBC.replace("0|8@1+ (1,0)", "0|8@1+ (2,0)")}), lake)
    assert sql(lake, values) == [(24,), (0,)]
    decode(put(folder, {"events.json": {"events": [event(upper_threshold=50)]}}), lake)
    assert sql(lake, "from meta.tables where name = 'tbl_aggregations_events'") == []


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


def test_trouble_codes_of_all_senders_are_combined(folder, lake):
    dbc = f'BO_ {EXTENDED | 0x18FECAFE} DM01_DTC_1: 8 X\n SG_ DM01_SPN : 16|16@1+ (1,0) [0|0] "" X\n'
    dbc += f' SG_ DM01_SPN_High : 37|3@1+ (65536,0) [0|0] "" X\n{J1939}'
    frames = [(1, EXTENDED | 0x18FECA3D, [0, 0, 5, 0, 0x20]), (2, EXTENDED | 0x18FECA00, [0, 0, 9, 0, 0])]
    files = {
        "a.dbc": dbc,
        "a.MF4": log(frames),
        "custom-messages.json": [custom("Codes", "combine_dtcs", "CAN1_DM01_DTC_")],
    }
    decode(put(folder, files), lake)
    assert sql(lake, "select * exclude (device, date_created) from can.codes") == [
        (at(1), 5, 65536, 0x3D, 65541),
        (at(2), 9, 0, 0, 9),
    ]


def fahrenheit(rows, setting):
    return rows.append_column("Fahrenheit", pc.add(pc.multiply(rows["Heat"], 1.8), 32))


def test_a_users_function_comes_from_the_settings_alone(folder, lake):
    path = f"{__name__}:fahrenheit"
    put(
        folder,
        {"a.dbc": DBC, "a.MF4": heats([10]), "custom-messages.json": [custom("Warm", path, ["CAN1_Oil"])]},
    )
    with pytest.raises(SettingsError, match=r"\[0\].function: .* is not one of"):
        decode(folder, lake)
    decode(
        put(folder, {"custom-messages.json": [custom("Warm", "mine", ["CAN1_Oil"])]}),
        lake,
        functions={"mine": path},
    )
    assert sql(lake, "select Fahrenheit from can.warm") == [(50,)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "events.json",
            {"events": [event(trigger_signals=["heet"])]},
            "events[0]: CAN1_Oil has no signal heet; the nearest is Heat",
        ),
        ("events.json", {"events": [event(raster="soon")]}, "events[0].raster: expected"),
        (
            "events.json",
            {"events": [event(exact_match="false")]},
            "events[0].exact_match: Input should be a valid boolean",
        ),
        ("events.json", {"events": [event(messages_filtered_list=["CAN1_Oil"])]}, "events[0]: with equals"),
        (
            "custom-messages.json",
            [custom("Z", "custom_geofences", ["CAN1_Pos"])],
            "[0].function: custom_geofences needs",
        ),
        (
            "custom-messages.json",
            [custom("Z", "delta_distance", ["CAN1_Pos"])],
            "[0]: CAN1_Pos has no signal DistanceTrip",
        ),
        (
            "custom-messages.json",
            [custom("CAN1_Oil", "resample", ["CAN1_Pos"])],
            "[0].custom_message_name: a DBC writes",
        ),
        ("geofences.json", [FENCES[0] | {"latitude": 91}], "[0].latitude: Input should be less"),
        (
            "aggregations.json",
            trip_rules(first="01/05/2024"),
            "config.date.start_date: expected a date as YYYY-MM-DD",
        ),
        (
            "aggregations.json",
            trip_rules(signal="Hear"),
            "cluster_details[0].details.aggregations[0]: CAN1_Oil has no signal Hear",
        ),
    ],
)
def test_a_bad_rule_is_named_before_any_work(folder, lake, name, content, message):
    with pytest.raises(SettingsError) as caught:
        decode(put(folder, {"a.dbc": DBC, "a.MF4": heats([1]), name: content}), lake)
    assert f"{name}: {message}" in str(caught.value)
    assert not lake.exists()


def test_an_unknown_message_or_key_is_a_notice(folder, lake):
    rules = {"events": [event(messages_filtered_list=[["CAN1_Oyl"]], colour="red")]}
    assert decode(put(folder, {"a.dbc": DBC, "events.json": rules}), lake).notices == [
        "events.json: unknown key events[0].colour is ignored",
        "events.json: events[0]: there is no message CAN1_Oyl; the nearest is CAN1_Oil",
    ]


def test_only_events_in_new_uploads_are_emitted(folder, lake):
    def emitted(files, job=DecodeSettings):
        sent, runner = [], Runner()
        runner.emit = lambda name, resource, payload: sent.append((name, payload["SignalValue"]))
        (uploads if job is DecodeSettings else backlog).run(job(input=put(folder, files), lake=lake), runner)
        return sent

    assert emitted({"a.dbc": DBC, "events.json": {"events": [event()]}, "1.MF4": heats([0, 11, 1])}) == []
    assert emitted({"2.MF4": heats([12], 100, split=2)}) == [("buslake.event.start", 12)]
    assert emitted({"2.MF4": heats([12, 2], 100, split=2)}) == [("buslake.event.stop", 2)]
    assert emitted({"3.MF4": heats([13], 200, split=3)}, backlog.BacklogSettings) == []
    assert emitted({"a.dbc": DBC.replace("0|8@1+ (1,0)", "0|8@1+ (1,1)")}) == []


def test_another_input_folders_rules_leave_a_devices_events_alone(folder, lake, tmp_path):
    decode(put(folder, {"a.dbc": DBC, "a.MF4": heats([0, 12]), "events.json": {"events": [event()]}}), lake)
    files = {
        "a.dbc": DBC,
        "a.MF4": heats([0, 12], device="11111111"),
        "events.json": {"events": [event("Other")]},
    }
    decode(put(tmp_path / "elsewhere", files), lake)
    found = sql(lake, "select DeviceID, EventName from tbl_aggregations_events order by 1")
    assert found == [("11111111", "Other"), (DEVICE, "Hot")]


def test_a_name_without_its_senders_suffix_is_pointed_out(folder, lake):
    dbc = DBC.replace("BO_ 1 ", f"BO_ {EXTENDED | 0x18FEEEFE} ") + J1939
    files = {
        "a.dbc": dbc,
        "a.MF4": log([(0, EXTENDED | 0x18FEEE00, [1])]),
        "events.json": {"events": [event()]},
    }
    assert decode(put(folder, files), lake).notices == [
        "events.json: no device has rows of CAN1_Oil; the nearest is CAN1_Oil_S00"
    ]
