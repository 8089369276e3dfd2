"""The SQL of the views that a reduction needs: the beam, each pixel's angles, and wavelength, d-spacing and Q."""

import json

from buslake.neutron.tables import declared

PLANCK_OVER_MASS = 6.62607015e-34 / 1.67492750056e-27 * 10
"""A neutron's wavelength in angstroms, if it flies one metre in a nanosecond. From CODATA 2022."""

_BEAM = dict.fromkeys(["l1", *(f"{v}_{axis}" for v in ("sample", "beam", "up") for axis in "xyz")], "DOUBLE")
_COMPONENT = declared(
    "kind VARCHAR, name VARCHAR, x DOUBLE, y DOUBLE, z DOUBLE, flight_path DOUBLE, pixel_id BIGINT, source VARCHAR"
)


def _described(key: str, structure: object) -> str:
    """The rows of one part of the JSON that is stored with each run."""
    return f"""
SELECT f.run_name, unnest(from_json(s.components -> '{key}', '{json.dumps(structure)}'), recursive := true),
    instrument, run_id
FROM ({{stored}}) s JOIN neutron.run_facts f USING (instrument, run_id)"""


BEAMS = _described("beam", _BEAM)
COMPONENTS = _described("components", [_COMPONENT])


def _pixels() -> str:
    """Pixels with their distances and angles. A monitor's l2 is what remains of its flight path, as in Mantid."""
    x, y, z = (f"(p.{axis} - sample_{axis})" for axis in "xyz")
    along = f"({x} * beam_x + {y} * beam_y + {z} * beam_z)"
    across = [
        f"({y} * beam_z - {z} * beam_y)",
        f"({z} * beam_x - {x} * beam_z)",
        f"({x} * beam_y - {y} * beam_x)",
    ]
    off_axis = " + ".join(f"{part} * {part}" for part in across)
    side = " + ".join(f"{part} * -up_{axis}" for part, axis in zip(across, "xyz", strict=True))
    return f"""
SELECT p.* EXCLUDE (geometry_id, instrument, run_id), l1,
    CASE WHEN is_monitor THEN sqrt({off_axis} + ({along} + l1) * ({along} + l1)) - l1
        ELSE sqrt({x} * {x} + {y} * {y} + {z} * {z}) END AS l2,
    CASE WHEN NOT is_monitor THEN atan2(sqrt({off_axis}), {along}) END AS two_theta,
    CASE WHEN NOT is_monitor THEN atan2({x} * up_x + {y} * up_y + {z} * up_z + 0, {side} + 0) END AS phi,
    instrument, run_id
FROM neutron.run_pixels p JOIN neutron.beams USING (run_name, instrument, run_id)"""


PIXELS = _pixels()
# A spectrum with a detector that is not placed has no place.
SPECTRUM_GEOMETRY = f"""
SELECT run_name, spectrum, is_monitor, count(*) AS detectors,
    {", ".join(f"if(count({n}) = count(*), avg({n}), NULL) AS {n}" for n in ("x", "y", "z", "l1", "l2", "two_theta"))},
    if(count(phi) = count(*), atan2(avg(sin(phi)), avg(cos(phi))), NULL) AS phi, instrument, run_id
FROM neutron.pixels WHERE spectrum IS NOT NULL GROUP BY run_name, spectrum, is_monitor, instrument, run_id"""

_BY_DETECTOR = "instrument IN (SELECT instrument FROM neutron.streams WHERE ids_are_detectors)"
_PLACE = "run_name, instrument, run_id, is_monitor, l1, l2, two_theta, phi"
_BY_SPECTRUM = f"SELECT spectrum AS id, {_PLACE} FROM neutron.spectrum_geometry"
_BY_EVENT_ID = f"""{_BY_SPECTRUM} WHERE NOT {_BY_DETECTOR}
    UNION ALL SELECT pixel_id, {_PLACE} FROM neutron.pixels WHERE {_BY_DETECTOR}"""


def _converted(view: str, places: str, id_column: str, tof_ns: str, more: str = "") -> str:
    """A view's rows with their geometry and what follows from a time of flight, if scattering is elastic.

    A monitor is found by the name of its stream, else its own, else by its id. The joins repeat `run_name`, so
    that a filter on it reaches their right sides.
    """
    return f"""
SELECT * EXCLUDE (per_ns), wavelength / nullif(2 * sin(two_theta / 2), 0) AS d_spacing,
    4 * pi() * sin(two_theta / 2) / nullif(wavelength, 0) AS q
FROM (
    SELECT *, {PLANCK_OVER_MASS}::DOUBLE / nullif(l1 + l2, 0) AS per_ns, {tof_ns} * per_ns AS wavelength{more}
    FROM (
        SELECT e.*, coalesce(m.l1, g.l1) AS l1, if(m.source IS NULL, g.l2, m.l2) AS l2, g.two_theta, g.phi
        FROM neutron.{view} e
        LEFT JOIN ({places}) g ON g.run_name = e.run_name AND g.instrument = e.instrument AND g.run_id = e.run_id
            AND g.id = e.{id_column} AND g.is_monitor = (e.monitor IS NOT NULL)
        LEFT JOIN (
            SELECT run_name, instrument, run_id, coalesce(source, name) AS source, any_value(l1) AS l1,
                any_value(flight_path - l1) AS l2
            FROM neutron.components JOIN neutron.beams USING (run_name, instrument, run_id)
            WHERE kind = 'monitor' GROUP BY ALL HAVING count(*) = 1
        ) m ON m.run_name = e.run_name AND m.instrument = e.instrument AND m.run_id = e.run_id
            AND m.source = e.monitor
    )
)"""


CONVERTED_EVENTS = _converted("events", _BY_EVENT_ID, "pixel_id", "tof_ns")
CONVERTED_SPECTRA = _converted(
    "spectra",
    _BY_SPECTRUM,
    "spectrum",
    "(tof_low_ns + tof_high_ns) / 2",
    ", tof_low_ns * per_ns AS wavelength_low, tof_high_ns * per_ns AS wavelength_high",
)
