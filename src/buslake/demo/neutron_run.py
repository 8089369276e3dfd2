"""A generated small-angle scattering run: a ring on a square detector, while the sample warms up."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buslake.demo import neutron_wire

PULSE_NS = 100_000_000
DISTANCE_M = 4.0


def structure(side: int) -> str:
    """The `nexus_structure` of a detector one metre square, with pixels numbered from 1, row by row."""

    def dataset(name: str, values: object, **attributes: object) -> dict[str, object]:
        listed = [{"name": key, "values": value} for key, value in attributes.items()]
        return {"module": "dataset", "config": {"name": name, "values": values}, "attributes": listed}

    def group(name: str, nx_class: str, *children: object) -> dict[str, object]:
        attributes = [{"name": "NX_class", "values": nx_class}]
        return {"type": "group", "name": name, "attributes": attributes, "children": children}

    steps = ((np.arange(side) + 0.5) / side - 0.5).round(7)
    half = 0.5 / side
    corners = [[-half, -half, 0], [half, -half, 0], [half, half, 0], [-half, half, 0]]
    faces = (dataset("winding_order", [0, 1, 2, 3]), dataset("faces", [0]))
    along_beam = {"transformation_type": "translation", "vector": [0, 0, 1], "depends_on": "."}
    detector = group(
        "detector",
        "NXdetector",
        dataset("detector_number", list(range(1, side * side + 1))),
        dataset("x_pixel_offset", np.tile(steps, side).tolist(), units="m"),
        dataset("y_pixel_offset", np.repeat(steps, side).tolist(), units="m"),
        dataset("depends_on", "transformations/distance"),
        group(
            "transformations", "NXtransformations", dataset("distance", DISTANCE_M, units="m", **along_beam)
        ),
        group("pixel_shape", "NXoff_geometry", dataset("vertices", corners, units="m"), *faces),
    )
    return json.dumps(
        {"children": [group("entry", "NXentry", group("instrument", "NXinstrument", detector))]}
    )


def scatter(random: np.random.Generator, count: int, side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Times of flight in ns, in no order, and the pixels that were hit."""
    tof_ns = (random.gamma(5, 7e6, count) + 4e6) % PULSE_NS
    radius = np.where(
        random.random(count) < 0.5, random.normal(0.3, 0.025, count), random.rayleigh(0.13, count)
    )
    angle = random.uniform(0, 2 * np.pi, count)
    column, row = (((0.5 + radius * turn(angle)) % 1 * side).astype(np.int32) for turn in (np.cos, np.sin))
    return tof_ns.astype(np.int32), row * side + column + 1


def run_messages(
    instrument: str,
    run_name: str,
    start_ms: int,
    pulses: int = 200,
    events_per_pulse: int = 1000,
    side: int = 64,
) -> Iterator[tuple[str, bytes]]:
    """The topic and payload of each message of a whole run. It is the same run every time."""
    random = np.random.default_rng(0)
    start_ns = start_ms * 10**6
    yield f"{instrument}_sampleEnv", neutron_wire.f144("temperature", start_ns - 10**9, 290.0)
    yield (
        f"{instrument}_runInfo",
        neutron_wire.pl72(run_name, start_ms, instrument=instrument, structure=structure(side)),
    )
    for pulse in range(pulses):
        at_ns = start_ns + pulse * PULSE_NS
        yield (
            f"{instrument}_events",
            neutron_wire.pu00("beam", pulse, at_ns, 0, random.normal(0.0011, 0.00002)),
        )
        hits = scatter(random, events_per_pulse, side)
        yield f"{instrument}_events", neutron_wire.ev44("detector", pulse, [at_ns], [0], *hits)
        yield (
            f"{instrument}_monitors",
            neutron_wire.ev44("monitor", pulse, [at_ns], [0], scatter(random, 20, side)[0], []),
        )
        yield f"{instrument}_choppers", neutron_wire.tdct("chopper", [at_ns + 1_500_000])
        if pulse % 10 == 9:
            yield f"{instrument}_sampleEnv", neutron_wire.f144("temperature", at_ns, 290.0 + (pulse + 1) / 20)
    yield f"{instrument}_runInfo", neutron_wire.run_stop(run_name, start_ms + pulses * PULSE_NS // 10**6)
