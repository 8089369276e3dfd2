"""Backlogs for the benchmarks. Each has noise in an eighth of its payload bits, and a DBC for every frame."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import buslake
from buslake.demo.fleet import POSITION
from buslake.demo.mf4 import Generation, Traffic, write_log
from buslake.demo.traffic import J1939, Field, Periodic, dbc_text, interleave

START_S = 1_777_870_800
# The rates of a truck's main bus, as (period in ms, messages): 61 identifiers and 1,900 frames a second.
TRUCK_RATES = ((10, 8), (20, 10), (50, 8), (100, 17), (250, 4), (1000, 14))

Source = Callable[[int, int, np.random.Generator], Traffic]


def _fields(prefix: str, random: np.random.Generator, first: int = 0, end: int = 64) -> list[Field]:
    """States, percentages and measurements, about six and a half to eight bytes, as in J1939."""
    fields: list[Field] = []
    while first < end:
        bits = int(random.choice([4, 8, 16], p=[0.2, 0.42, 0.38])) if first % 8 == 0 else 4
        bits = min(bits, end - first)
        factor = 1 if bits == 4 else float(random.choice([0.125, 0.4, 0.05, 1]))
        offset = -40 * (len(fields) % 3 == 0 and bits > 4)
        top = {4: 13, 8: 250, 16: 0xFAFF}[bits] * factor + offset
        fields.append(Field(f"{prefix}S{len(fields)}", first, bits, factor, offset, "", round(top, 3)))
        first += bits
    return fields


def _noisy(seed: int, times: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Eight of the 64 bits are noise, at places that differ by message. The rest changes every 20 s."""
    own = np.random.default_rng(seed)
    mask = np.uint64(sum(1 << int(bit) for bit in own.choice(64, 8, replace=False)))
    steady = own.integers(0, 1 << 64, dtype=np.uint64) ^ (
        own.integers(0, 1 << 64, 64, np.uint64) & np.uint64(0x0303030303030303)
    )
    return (
        steady[times // 20_000_000 % 64] & ~mask | random.integers(0, 1 << 64, len(times), np.uint64) & mask
    )


def _periodic(messages: list[Periodic]) -> Source:
    def source(start_us: int, end_us: int, random: np.random.Generator) -> Traffic:
        schedule = [(message, message.times(start_us, end_us, random)) for message in messages]
        return interleave([m.frames(times, _noisy(m.identifier, times, random)) for m, times in schedule])

    return source


def truck(rates: tuple[tuple[int, int], ...] = TRUCK_RATES) -> tuple[str, Source]:
    random = np.random.default_rng(1)
    periods = [period for period, count in rates for _ in range(count)]
    messages = [
        Periodic(f"M{n}", 0x98F00000 + (n << 8), period * 1000, _fields(f"M{n}", random))
        for n, period in enumerate(periods)
    ]
    messages[len(messages) // 2] = POSITION._replace(identifier=0x98FEF300, period_us=100_000, bus=1)
    return dbc_text(messages, J1939), _periodic(messages)


def multiplexed() -> tuple[str, Source]:
    """Ten messages, each cycling through 32 branches."""
    random, messages = np.random.default_rng(2), []
    for n in range(10):
        branches = [
            f._replace(name=f"{f.name} m{b}") for b in range(32) for f in _fields(f"M{n}B{b}", random, 8)
        ]
        messages.append(Periodic(f"M{n}", 0x100 + n, 5000, [Field("Page M", 0, 8), *branches]))

    def source(start_us: int, end_us: int, random: np.random.Generator) -> Traffic:
        traffic = _periodic(messages)(start_us, end_us, random)
        traffic.payload[:, 0] = traffic.elapsed_us // 5000 % 32
        return traffic

    return dbc_text(messages), source


def wide(isotp: bool) -> tuple[str, Source]:
    """Eight messages of 62 bytes: as CAN FD frames, or as ISO-TP transfers of nine classic frames."""
    random = np.random.default_rng(3)
    messages = [Periodic(f"M{n}", 0x7E8 + n, 36_000, _fields(f"M{n}", random, 0, 496)) for n in range(8)]
    attributes = 'BA_DEF_ BO_ "TransportProtocolType" STRING ;\nBA_DEF_DEF_ "TransportProtocolType" "";\n'
    attributes += "".join(f'BA_ "TransportProtocolType" BO_ {m.identifier} "ISOTP";\n' for m in messages)

    def source(start_us: int, end_us: int, random: np.random.Generator) -> Traffic:
        parts = []
        for message in messages:
            times = message.times(start_us, end_us, random)
            data = np.stack([_noisy(8 * message.identifier + n, times, random) for n in range(8)], 1).view(
                np.uint8
            )
            if isotp:
                frames = np.empty((len(times), 9, 8), np.uint8)
                frames[:, :, 0], frames[:, 0, :2] = 0x20 + np.arange(9), (0x10, 62)
                frames[:, 0, 2:], frames[:, 1:, 1:] = data[:, :6], data[:, 6:62].reshape(-1, 8, 7)
                parts.append(
                    message.frames((times[:, None] + 1000 * np.arange(9)).ravel(), frames.view("<u8").ravel())
                )
            else:
                parts.append(
                    message.frames(times, times)._replace(payload=data, length=np.full(len(times), 64))
                )
        return interleave(parts)

    return dbc_text(messages, attributes * isotp).replace(
        ": 8 Node", ": 62 Node" if isotp else ": 64 Node"
    ), source


def logs(source: Source, seconds: float, generation: Generation = "C") -> Iterator[tuple[str, bytes]]:
    """Endless logs of `seconds` each, of four devices in turn. Twelve different bodies are used over and over."""
    span = int(seconds * 1e6)
    bodies: dict[int, bytes] = {}
    for index in itertools.count():
        device, number = f"BE4C000{index % 4}", index // 4
        session, split = divmod(number, 12)
        if split not in bodies:
            traffic = source(split * span, (split + 1) * span, np.random.default_rng(split))
            nothing = traffic.take(slice(0))
            bodies[split] = write_log(traffic, device, 0, 0, 0, generation)[
                len(write_log(nothing, device, 0, 0, 0, generation)) :
            ]
        start_s = START_S + session * int(12 * seconds + 3600)
        header = write_log(nothing, device, session + 1, split + 1, start_s, generation)
        yield f"{device}/{session + 1:08d}/{split + 1:08d}.MF4", header + bodies[split]


def write_backlog(
    folder: Path,
    kind: tuple[str, Source],
    seconds: float,
    megabytes: float = 1e9,
    count: int = 10**9,
    generation: Generation = "C",
) -> Path:
    folder.mkdir(parents=True)
    (folder / "can1-bus.dbc").write_text(kind[0])
    written = 0
    for key, data in itertools.islice(logs(kind[1], seconds, generation), count):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        written += (folder / key).write_bytes(data)
        if written >= megabytes * 1e6:
            break
    return folder


def write_rules(folder: Path, lake: Path) -> None:
    """Five events on messages of 100 to 1 Hz, a geofence, and a join of three messages.

    Each event's thresholds are the extremes of its signal in `lake`, so that it does occur.
    """

    def match(*names: str) -> dict[str, object]:
        return {
            "messages_match_type": "equals",
            "messages_filtered_list": [[f"CAN1_{name}_S00" for name in names]],
        }

    extremes = "select min(M{0}S1) as lower_threshold, max(M{0}S1) as upper_threshold from can.can1_m{0}_s00"
    events = [
        match(f"M{n}")
        | {"event_name": f"E{n}", "trigger_signals": [f"M{n}S1"]}
        | buslake.connect(lake).sql(extremes.format(n)).to_arrow_table().to_pylist()[0]
        | {"rising_as_start": True, "exact_match": False, "raster": raster}
        for n, raster in ((0, ""), (9, "1s"), (20, ""), (31, "0.2s"), (50, ""))
    ]
    custom = [
        match("GnssPos")
        | {"custom_message_name": "Zone", "raster": "1s", "prefix": False, "function": "custom_geofences"},
        match("M1", "M10", "M32")
        | {"custom_message_name": "Joined", "raster": "1s", "prefix": True, "function": "resample"},
    ]
    fences = [
        {"id": n + 1, "name": f"Site {n}", "latitude": 50 + n, "longitude": 10, "radius": 5}
        for n in range(10)
    ]
    files = {
        "events": {"general": {"messages_gps": ["CAN1_GnssPos_S00"]}, "events": events},
        "custom-messages": custom,
        "geofences": fences,
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
