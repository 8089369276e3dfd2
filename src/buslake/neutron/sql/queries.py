"""The SQL of the `neutron` views. `{stored}` stands for a table's files."""

from buslake.neutron.records import UPDATES_PER_STREAM
from buslake.neutron.tables import MINUTE_NS

_MESSAGE = "update_id, topic, kafka_partition, kafka_offset"


def _run_by_update(is_monitor: str, added: str = "", lookups: str = "") -> str:
    """SQL that gives each pulse or event its run, as `stored` and `w`. `lookups` joins more columns to `w`.

    A minute meets a run or two, so this is a hash join and not a sort. A filter on the run also narrows
    `update_id`, by which DuckDB skips the row groups of all other runs. DISTINCT keeps the joins in this order.
    """
    return f"""
SELECT w.run_name, stored.* REPLACE ({is_monitor} AS is_monitor), w.run_id{added}
FROM ({{stored}}) stored JOIN (
    FROM (
        SELECT DISTINCT update_id, minute, since_ns, until_ns, run_name, run_id, w.instrument
        FROM (SELECT instrument, update_id, unnest(pulse_minutes) AS minute FROM neutron.updates) u
        JOIN neutron.run_windows w ON w.instrument = u.instrument AND NOT w.with_grace
            AND w.since_ns < (u.minute + 1) * {MINUTE_NS} AND u.minute * {MINUTE_NS} < w.until_ns
    ) LEFT JOIN neutron.monitor_sources USING (instrument, run_id) {lookups}
) w ON stored.update_id = w.update_id AND epoch_ns(stored.pulse_time) // {MINUTE_NS} = w.minute
    AND epoch_ns(stored.pulse_time) >= w.since_ns AND epoch_ns(stored.pulse_time) < w.until_ns"""


RUNS = """
SELECT stored.* EXCLUDE (components) REPLACE (f.run_name AS run_name), f.complete
FROM ({stored}) stored JOIN neutron.run_facts f USING (instrument, run_id)"""

RUN_PIXELS = """
SELECT r.run_name, g.*, r.instrument, r.run_id
FROM neutron.runs r JOIN neutron.geometries g USING (geometry_id)"""

# A map is sent about when its run starts, just before or just after, so a run takes the one that is in
# force at its middle. A run start's own map is already in its geometry, and stands.
_MAP_ENTRIES = f"""
SELECT run_name, instrument, run_id, geometry_id, pixel_id, min(spectrum) AS spectrum FROM (
    SELECT r.*, unnest(detectors) AS pixel_id, unnest(spectra) AS spectrum FROM ({{stored}}) JOIN (
        SELECT f.run_name, f.instrument, f.run_id, r.geometry_id, {_MESSAGE}
        FROM neutron.run_facts f JOIN neutron.runs r USING (instrument, run_id) ASOF JOIN (
            SELECT instrument, time, {_MESSAGE},
                CASE WHEN time > min(time) OVER (PARTITION BY instrument) THEN epoch_ns(time) ELSE 0 END AS since_ns
            FROM ({{stored}})
            QUALIFY row_number() OVER (PARTITION BY instrument, time ORDER BY kafka_offset DESC, update_id) = 1
        ) m ON f.instrument = m.instrument AND f.middle_ns >= m.since_ns
        WHERE epoch_ns(m.time) <= f.over_ns AND coalesce(r.geometry_id, '') NOT IN (
            SELECT DISTINCT geometry_id FROM neutron.geometries WHERE spectrum IS DISTINCT FROM pixel_id
        )
    ) r USING ({_MESSAGE})
) GROUP BY ALL"""

MAPPED_RUN_PIXELS = f"""
SELECT p.* REPLACE (CASE WHEN mapped.run_id IS NULL THEN p.spectrum ELSE m.spectrum END AS spectrum)
FROM ({RUN_PIXELS}) p LEFT JOIN ({_MAP_ENTRIES}) m USING (run_name, instrument, run_id, pixel_id)
LEFT JOIN (SELECT DISTINCT run_name, instrument, run_id FROM ({_MAP_ENTRIES})) mapped
    USING (run_name, instrument, run_id)
UNION ALL BY NAME
SELECT *, false AS is_monitor FROM ({_MAP_ENTRIES}) ANTI JOIN neutron.geometries USING (geometry_id, pixel_id)"""

# The ids that stand for a monitor in events, and for no detector.
_MONITOR_IDS = """
SELECT run_name, instrument, run_id, CASE WHEN by_detector THEN pixel_id ELSE spectrum END AS id,
    min(coalesce(component, pixel_id::VARCHAR)) AS monitor
FROM (FROM neutron.run_pixels WHERE is_monitor)
ANTI JOIN (FROM neutron.geometries WHERE NOT is_monitor) USING (geometry_id, pixel_id)
JOIN (SELECT instrument, bool_or(ids_are_detectors) AS by_detector FROM neutron.streams GROUP BY ALL)
    USING (instrument)
GROUP BY ALL"""

_VETOED = """
SELECT DISTINCT p.run_name, p.instrument, p.pulse_time FROM (FROM neutron.pulse_messages WHERE vetos <> 0) p
ASOF LEFT JOIN (SELECT instrument, time, arg_max(mask, kafka_offset) AS mask FROM neutron.veto_masks GROUP BY ALL) m
    ON p.instrument = m.instrument AND p.pulse_time >= m.time
WHERE p.vetos & coalesce(m.mask, -1) <> 0"""

# This join and those like it repeat `run_name`, so that a filter on it reaches their right sides.
_JOIN_VETOED = f"""LEFT JOIN ({_VETOED}) v
    ON v.pulse_time = e.pulse_time AND v.instrument = e.instrument AND v.run_name IS NOT DISTINCT FROM e.run_name"""

# A run's monitors come along as text, which the join need not copy, and which few events get as far as.
# Another join would cost every query, since DuckDB drops only the columns that are not asked for.
_BY_SOURCE = (
    "(is_monitor OR CASE WHEN {in_any_run} THEN contains(w.sources, ',' || hex(source) || ',') END IS TRUE)"
)
_BY_ID = "CASE WHEN pixel_id BETWEEN w.lowest AND w.highest THEN w.names ->> pixel_id::VARCHAR END"
_JOIN_MONITOR_IDS = f"""LEFT JOIN (
    SELECT run_name, instrument, run_id, json_group_object(id, monitor) AS names, min(id) AS lowest,
        max(id) AS highest
    FROM ({_MONITOR_IDS}) WHERE id IS NOT NULL GROUP BY ALL
) USING (run_name, instrument, run_id)"""
_PLACED_EVENTS = _run_by_update(
    f"{_BY_SOURCE} OR {_BY_ID} IS NOT NULL",
    f", if({_BY_SOURCE}, source, {_BY_ID}) AS monitor",
    _JOIN_MONITOR_IDS,
)

PULSE_MESSAGES = _run_by_update(_BY_SOURCE)
EVENTS = f"SELECT e.*, v.pulse_time IS NOT NULL AS vetoed FROM ({_PLACED_EVENTS}) e {_JOIN_VETOED}"

# Events are read only for messages whose ids enclose a monitor's, or were stored without those bounds.
_MONITOR_EVENTS_BY_ID = f"""
SELECT p.run_name, p.instrument, pulse_time, count(*) AS events FROM ({{stored}}) JOIN (
    SELECT DISTINCT run_name, instrument, update_id, pulse_time, source, id AS pixel_id, is_monitor
    FROM neutron.pulse_messages JOIN ({_MONITOR_IDS}) USING (run_name, instrument, run_id)
    WHERE NOT is_monitor AND events > 0 AND coalesce(id BETWEEN lowest_id AND highest_id, true)
) p USING (update_id, pulse_time, source, pixel_id, is_monitor) GROUP BY ALL"""

PULSES = f"""
SELECT run_name, pulse_time, period, if(vetoed, 0 * charge, charge) AS proton_charge,
    if(vetoed, 0, of_detectors) AS events, if(vetoed, 0, of_monitors) AS monitor_events, vetos, running,
    instrument, run_id, vetoed, of_detectors AS raw_events, charge AS raw_proton_charge
FROM (
    SELECT e.* REPLACE (
        (of_detectors - coalesce(i.events, 0))::BIGINT AS of_detectors,
        (of_monitors + coalesce(i.events, 0))::BIGINT AS of_monitors
    ), v.pulse_time IS NOT NULL AS vetoed
    FROM (
        SELECT run_name, pulse_time, max(period) AS period, max(proton_charge) AS charge,
            sum(if(is_monitor, 0, events)) AS of_detectors, sum(if(is_monitor, events, 0)) AS of_monitors,
            bit_or(vetos) AS vetos, bool_or(running) AS running, instrument, run_id
        FROM neutron.pulse_messages GROUP BY ALL
    ) e LEFT JOIN ({_MONITOR_EVENTS_BY_ID}) i
        ON i.pulse_time = e.pulse_time AND i.instrument = e.instrument AND i.run_name = e.run_name
    {_JOIN_VETOED}
)"""

_BINNED_EVENTS = f"""
SELECT e.run_name, coalesce(p.period, 0) AS period, e.monitor,
    CASE WHEN m.pixel_id IS NULL OR e.is_monitor THEN e.pixel_id ELSE m.spectrum END AS spectrum,
    floor(e.tof_ns / s.tof_bin_ns)::BIGINT AS tof_bin, s.tof_bin_ns, e.instrument, e.run_id, e.update_id
FROM neutron.events e
JOIN neutron.streams s ON s.number = e.update_id // {UPDATES_PER_STREAM}
LEFT JOIN (
    SELECT instrument, pulse_time, run_name, max(period) AS period FROM neutron.pulse_messages
    WHERE period > 0 GROUP BY ALL
) p ON p.instrument = e.instrument AND p.pulse_time = e.pulse_time
    AND p.run_name IS NOT DISTINCT FROM e.run_name
LEFT JOIN (
    SELECT run_id, run_name, instrument, pixel_id, spectrum FROM neutron.run_pixels
    WHERE NOT is_monitor AND instrument IN (SELECT instrument FROM neutron.streams WHERE ids_are_detectors)
) m ON m.instrument = e.instrument AND m.run_id = e.run_id AND m.run_name = e.run_name
    AND m.pixel_id = e.pixel_id
WHERE NOT e.vetoed"""

SPECTRA = f"""
SELECT run_name, period, monitor, spectrum, tof_bin, tof_bin * tof_bin_ns AS tof_low_ns,
    (tof_bin + 1) * tof_bin_ns AS tof_high_ns, count(*) AS counts, instrument, run_id
FROM ({_BINNED_EVENTS}) GROUP BY ALL"""


def run_by_time(with_grace: bool) -> str:
    """SQL that gives each row its run by an ASOF join, for tables whose times in one update lie far apart."""
    return f"""
SELECT w.run_name, stored.*, w.run_id FROM ({{stored}}) stored
ASOF JOIN (FROM neutron.run_windows WHERE with_grace = {with_grace}) w
    ON stored.instrument = w.instrument AND epoch_ns(stored.time) >= w.since_ns"""


def _newest_bins(messages: str, group: str, extra: str = "") -> str:
    """A row per bin of the newest message of each histogram, or slice of one, in each group.

    A message's time counts as no later than its Kafka timestamp, so that a wrong date cannot stay the
    newest. The choice is made without the arrays, which are then read for the chosen messages alone.
    """
    return f"""
SELECT run_name, source, time, spectra[i % len(spectra) + 1] AS spectrum,
    corner[1] + i // len(spectra) AS bin, edges[1][bin + 1] AS x_low,
    edges[1][bin + if(len(edges[1]) = shape[1], 1, 2)] AS x_high, units[1] AS x_unit, counts[i + 1] AS counts,
    errors[i + 1] AS error, info, instrument, run_id, coalesce(periods[i % len(spectra) + 1], 0) AS period{extra}
FROM (
    SELECT *, unnest(range(len(counts))) AS i FROM ({{stored}}) JOIN (
        SELECT {_MESSAGE}, run_name, run_id{extra} FROM ({messages})
        QUALIFY row_number() OVER (
            PARTITION BY {group}, source, corner
            ORDER BY least(time, sent_at) DESC, kafka_offset DESC, update_id DESC
        ) = 1
    ) USING ({_MESSAGE})
)"""


def _shown(table: str, listener: str) -> str:
    """A FROM clause that joins a table's rows with the workspaces that show their run."""
    return f"""neutron.{table} m JOIN neutron.outputs o
    ON o.listener = '{listener}' AND o.instrument = m.instrument AND o.run_id IS NOT DISTINCT FROM m.run_id"""


def _in_chunks(rows: str) -> str:
    """Rows of workspaces, with the chunk that each falls in and whether that is the last."""
    return f"""
SELECT m.*, u.chunk = max(u.chunk) OVER (PARTITION BY name) AS is_last,
    CASE accumulation WHEN 'append' THEN dense_rank() OVER (PARTITION BY name ORDER BY u.chunk)
        ELSE 1 END AS chunk
FROM ({rows}) m JOIN neutron.updates u USING (update_id)"""


HISTOGRAMS = _newest_bins("FROM neutron.histogram_messages", "instrument, run_name, run_id")

_PULSES_SHOWN = _shown("pulse_messages", "event")
_EVENT_CHUNKS = _in_chunks(
    f"SELECT DISTINCT name, accumulation, m.run_id, update_id FROM {_PULSES_SHOWN} WHERE events > 0"
)
_IN_PERIODS = "periods IS NOT NULL AND (n_periods > 1 OR corner[2] + shape[2] > 1)"
_HISTOGRAM_CHUNKS = _in_chunks(
    f"SELECT m.*, name, accumulation, {_IN_PERIODS} AS in_periods FROM {_shown('histogram_messages', 'histo')}"
)

# The names are complete before the events are joined, so that a filter on one spares the others' events.
WORKSPACES = f"""
SELECT c.full_name AS name, e.run_name, e.period, c.chunk, e.monitor AS source, e.spectrum, e.tof_bin AS bin,
    e.tof_bin * e.tof_bin_ns / 1000 AS x_low, (e.tof_bin + 1) * e.tof_bin_ns / 1000 AS x_high,
    'us' AS x_unit, count(*)::DOUBLE AS counts, e.instrument
FROM ({_BINNED_EVENTS}) e JOIN (
    FROM ({_EVENT_CHUNKS}) JOIN (
        SELECT name, period,
            CASE WHEN n_periods > 1 THEN name || '_' || (period + 1) ELSE name END AS full_name
        FROM (
            SELECT name, n_periods, period FROM {_PULSES_SHOWN} WHERE period > 0
            UNION SELECT name, n_periods, 0 FROM neutron.outputs
        )
    ) USING (name) WHERE is_last OR accumulation <> 'replace'
) c ON c.update_id = e.update_id AND c.run_id IS NOT DISTINCT FROM e.run_id AND c.period = e.period
GROUP BY ALL
UNION ALL
SELECT if(in_periods, name || '_' || (period + 1), name), run_name, period, chunk, source, spectrum, bin, x_low,
    x_high, x_unit, counts, instrument
FROM ({_newest_bins(_HISTOGRAM_CHUNKS, "name, chunk", ", name, chunk, in_periods")})"""
