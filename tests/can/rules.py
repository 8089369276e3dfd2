"""Control files for tests, and a small DBC and logs that they apply to."""

from datetime import datetime

from tests.can.builders import DEVICE, log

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


FENCES = [
    {"id": 7, "name": "Depot", "latitude": 48.1, "longitude": 11.5, "radius": 0.5},
    {"id": 8, "name": "Town", "latitude": 48.1, "longitude": 11.5, "radius": 1.2},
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


def heats(values, start=0, **header):
    return log([(start + 20 * n, 1, [value]) for n, value in enumerate(values)], **{"start": START} | header)
