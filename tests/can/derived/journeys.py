"""A random journey with its control files, and plain loops that say what should be derived from it."""

import itertools
import math
import random
import struct
from datetime import datetime, timedelta

from tests.can import segments
from tests.can.builders import DEVICE, at, log
from tests.can.rules import DBC, FENCES, START, custom, event, trip_rules

EVENTS = [
    event(),
    event("Slow", raster="7s", rising_as_start=False),
    event(
        "Exact", exact_match=True, messages_match_type="contains", messages_filtered_list="Oil", raster="1s"
    ),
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
