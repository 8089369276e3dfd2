"""The queries behind a capture's live pictures."""

from typing import Literal, NamedTuple

from buslake.lake.sql.relations import literal

RECENT_EVENTS = 5_000_000
"""A picture shows the run's newest updates, up to about this many events, so that its cost is bounded."""
_TOF = '"time of flight (ms)"'


class Picture(NamedTuple):
    key: str
    title: str
    kind: Literal["lines", "counts"]
    queries: list[str]
    """The first that gives rows is drawn."""


def pictures(instrument: str, run_id: str | None, listener: str) -> list[Picture]:
    """The detector as seen along the beam, or by pixel id if it is not placed, and the time-of-flight spectrum."""
    named = f"instrument = {literal(instrument)}"
    run = f"{named} AND run_id {'= ' + literal(run_id) if run_id else 'IS NULL'}"
    if listener == "histo":
        bins = f"(FROM neutron.histograms WHERE {run} QUALIFY source = min(source) OVER ())"
        images = [f"SELECT bin, spectrum, sum(counts) AS counts FROM {bins} GROUP BY ALL"]
        spectrum = (
            f"SELECT coalesce(x_low, bin) AS x, sum(counts) AS counts FROM {bins} GROUP BY 1 ORDER BY 1"
        )
    else:
        events = f"""(
            FROM neutron.events WHERE {run} AND NOT is_monitor AND NOT vetoed AND update_id IN (
                SELECT update_id FROM neutron.pulse_messages WHERE {run} GROUP BY update_id
                QUALIFY sum(sum(events)) OVER (ORDER BY update_id DESC) - sum(events) < {RECENT_EVENTS}
            ) LIMIT {4 * RECENT_EVENTS})"""
        by_detector = f"SELECT bool_or(ids_are_detectors) FROM neutron.streams WHERE {named}"
        placed = f"""
            SELECT x AS "x (m)", y AS "y (m)", coalesce(counts, 0) AS counts
            FROM (FROM neutron.pixels WHERE {run} AND x IS NOT NULL AND NOT is_monitor)
            LEFT JOIN (SELECT pixel_id AS id, count(*) AS counts FROM {events} GROUP BY 1)
                ON id = CASE WHEN ({by_detector}) THEN pixel_id ELSE spectrum END"""
        images = [
            placed,
            f"SELECT tof_ns / 1e6 AS {_TOF}, pixel_id FROM {events} WHERE pixel_id NOTNULL LIMIT 1000000",
        ]
        spectrum = (
            f'SELECT tof_ns // 200000 / 5 AS {_TOF}, count(*) AS "counts per 0.2 ms" '
            f"FROM {events} GROUP BY 1 ORDER BY 1"
        )
    return [
        Picture("detector-image", "Detector image", "counts", images),
        Picture("tof-spectrum", "Time-of-flight spectrum", "lines", [spectrum]),
    ]
