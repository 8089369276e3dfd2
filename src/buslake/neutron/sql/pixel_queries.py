"""The SQL that gives a run its pixels, their spectra and its monitors' ids. `{stored}` stands for `spectrum_maps`."""

from buslake.neutron.tables import MESSAGE_KEY

RUN_PIXELS = """
SELECT r.run_name, g.*, r.instrument, r.run_id
FROM neutron.runs r JOIN neutron.geometries g USING (geometry_id)"""

# A map is sent about when its run starts, just before or just after, so a run takes the one that is in
# force at its middle. A run start's own map is already in its geometry, and stands.
_MAP_ENTRIES = f"""
SELECT run_name, instrument, run_id, geometry_id, pixel_id, min(spectrum) AS spectrum FROM (
    SELECT r.*, unnest(detectors) AS pixel_id, unnest(spectra) AS spectrum FROM ({{stored}}) JOIN (
        SELECT f.run_name, f.instrument, f.run_id, r.geometry_id, {MESSAGE_KEY}
        FROM neutron.run_facts f JOIN neutron.runs r USING (instrument, run_id) ASOF JOIN (
            SELECT instrument, time, {MESSAGE_KEY},
                CASE WHEN time > min(time) OVER (PARTITION BY instrument) THEN epoch_ns(time) ELSE 0 END AS since_ns
            FROM ({{stored}})
            QUALIFY row_number() OVER (PARTITION BY instrument, time ORDER BY kafka_offset DESC, update_id) = 1
        ) m ON f.instrument = m.instrument AND f.middle_ns >= m.since_ns
        WHERE epoch_ns(m.time) <= f.over_ns AND coalesce(r.geometry_id, '') NOT IN (
            SELECT DISTINCT geometry_id FROM neutron.geometries WHERE spectrum IS DISTINCT FROM pixel_id
        )
    ) r USING ({MESSAGE_KEY})
) GROUP BY ALL"""

MAPPED_RUN_PIXELS = f"""
SELECT p.* REPLACE (CASE WHEN mapped.run_id IS NULL THEN p.spectrum ELSE m.spectrum END AS spectrum)
FROM ({RUN_PIXELS}) p LEFT JOIN ({_MAP_ENTRIES}) m USING (run_name, instrument, run_id, pixel_id)
LEFT JOIN (SELECT DISTINCT run_name, instrument, run_id FROM ({_MAP_ENTRIES})) mapped
    USING (run_name, instrument, run_id)
UNION ALL BY NAME
SELECT *, false AS is_monitor FROM ({_MAP_ENTRIES}) ANTI JOIN neutron.geometries USING (geometry_id, pixel_id)"""

# The ids that stand for a monitor in events, and for no detector.
MONITOR_IDS = """
SELECT run_name, instrument, run_id, CASE WHEN by_detector THEN pixel_id ELSE spectrum END AS id,
    min(coalesce(component, pixel_id::VARCHAR)) AS monitor
FROM (FROM neutron.run_pixels WHERE is_monitor)
ANTI JOIN (FROM neutron.geometries WHERE NOT is_monitor) USING (geometry_id, pixel_id)
JOIN (SELECT instrument, bool_or(ids_are_detectors) AS by_detector FROM neutron.streams GROUP BY ALL)
    USING (instrument)
GROUP BY ALL"""
