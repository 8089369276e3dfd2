"""The SQL that gives a run its pixels, their spectra and its monitors' ids. `{stored}` stands for `spectrum_maps`."""

from buslake.neutron.tables import MESSAGE_KEY

_RUN = "run_name, instrument, run_id"

# A map is sent about when its run starts, just before or just after, so a run takes the one that is in
# force at its middle. A run start's own map is already in its geometry, and stands.
RUN_MAPS = f"""
SELECT f.run_name, f.instrument, f.run_id, r.geometry_id, {MESSAGE_KEY}
FROM neutron.run_facts f JOIN neutron.runs r USING (instrument, run_id) ASOF JOIN (
    SELECT instrument, time, entries, {MESSAGE_KEY},
        CASE WHEN time > min(time) OVER (PARTITION BY instrument) THEN epoch_ns(time) ELSE 0 END AS since_ns
    FROM ({{stored}})
    QUALIFY row_number() OVER (PARTITION BY instrument, time ORDER BY kafka_offset DESC, update_id) = 1
) m ON f.instrument = m.instrument AND f.middle_ns >= m.since_ns
WHERE entries > 0 AND epoch_ns(m.time) <= f.over_ns AND coalesce(r.geometry_id, '') NOT IN (
    SELECT DISTINCT geometry_id FROM neutron.geometries WHERE spectrum IS DISTINCT FROM pixel_id
)"""


def _entries(wanted: str = "true") -> str:
    return f"""
SELECT {_RUN}, geometry_id, pixel_id, min(spectrum) AS spectrum FROM (
    SELECT r.*, unnest(detectors) AS pixel_id, unnest(spectra) AS spectrum
    FROM ({{stored}}) JOIN neutron.run_maps r USING ({MESSAGE_KEY})
) WHERE {wanted} GROUP BY ALL"""


def _pixels(has_maps: bool, wanted: str = "true") -> str:
    """The wanted pixels of each run's geometry, with their spectra."""
    placed = f"""
SELECT r.run_name, g.*, r.instrument, r.run_id
FROM neutron.runs r JOIN neutron.geometries g USING (geometry_id) WHERE {wanted}"""
    if not has_maps:
        return placed
    return f"""
SELECT p.* REPLACE (CASE WHEN chosen.run_id IS NULL THEN p.spectrum ELSE m.spectrum END AS spectrum)
FROM ({placed}) p LEFT JOIN ({_entries(wanted)}) m USING ({_RUN}, pixel_id)
LEFT JOIN neutron.run_maps chosen USING ({_RUN})"""


def run_pixels(has_maps: bool) -> str:
    """Each run's pixels, with those that only its map knows. A lake with no df12 maps is spared the joins."""
    unplaced = f"""
UNION ALL BY NAME
SELECT *, false AS is_monitor FROM ({_entries()}) ANTI JOIN neutron.geometries USING (geometry_id, pixel_id)"""
    return _pixels(has_maps) + (unplaced if has_maps else "")


def monitor_ids(has_maps: bool) -> str:
    """The ids that stand for a monitor in a run's events, and for no detector.

    Every query of events needs them, so only pixels that ever share a spectrum with a monitor are looked up.
    """
    pairs = "SELECT pixel_id, spectrum FROM neutron.geometries"
    pairs += " UNION ALL SELECT unnest(detectors), unnest(spectra) FROM ({stored})" if has_maps else ""
    return f"""
WITH of_monitors AS MATERIALIZED (SELECT pixel_id FROM neutron.geometries WHERE is_monitor),
wanted AS MATERIALIZED (
    FROM of_monitors UNION SELECT pixel_id FROM ({pairs})
    WHERE spectrum IN (SELECT spectrum FROM ({pairs}) SEMI JOIN of_monitors USING (pixel_id))
)
SELECT {_RUN}, CASE WHEN by_detector THEN pixel_id ELSE spectrum END AS id,
    min(coalesce(component, pixel_id::VARCHAR)) AS monitor
FROM ({_pixels(has_maps, "pixel_id IN (FROM wanted)")})
JOIN (SELECT instrument, bool_or(ids_are_detectors) AS by_detector FROM neutron.streams GROUP BY ALL)
    USING (instrument)
GROUP BY ALL HAVING bool_and(is_monitor)"""
