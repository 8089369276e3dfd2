"""The SQL of the `neutron` views. `{stored}` stands for a table's files."""

from buslake.neutron.records import UPDATES_PER_STREAM
from buslake.neutron.tables import MINUTE_NS

# A minute meets a run or two, so this is a hash join and not a sort. A filter on the run also
# narrows `update_id`, by which DuckDB skips the row groups of all other runs.
RUN_BY_UPDATE = f"""
SELECT w.run_name, stored.*, w.run_id FROM ({{stored}}) stored JOIN (
    SELECT update_id, minute, since_ns, until_ns, run_name, run_id
    FROM (SELECT instrument, update_id, unnest(pulse_minutes) AS minute FROM neutron.updates) u
    JOIN neutron.run_windows w ON w.instrument = u.instrument AND NOT w.with_grace
        AND w.since_ns < (u.minute + 1) * {MINUTE_NS} AND u.minute * {MINUTE_NS} < w.until_ns
) w ON stored.update_id = w.update_id AND epoch_ns(stored.pulse_time) // {MINUTE_NS} = w.minute
    AND epoch_ns(stored.pulse_time) >= w.since_ns AND epoch_ns(stored.pulse_time) < w.until_ns"""

PULSES = """
SELECT run_name, pulse_time, max(period) AS period, max(proton_charge) AS proton_charge,
    coalesce(sum(events) FILTER (NOT is_monitor), 0)::BIGINT AS events,
    coalesce(sum(events) FILTER (is_monitor), 0)::BIGINT AS monitor_events,
    bit_or(vetos) AS vetos, bool_or(running) AS running, instrument, run_id
FROM neutron.pulse_messages GROUP BY ALL"""

# Of several values with one time, the last to arrive is the one that a run starts with.
RUN_LOGS = """
SELECT *, false AS before_start FROM neutron.logs WHERE run_id IS NOT NULL
UNION ALL
SELECT r.run_name, l.* EXCLUDE (run_name, run_id), r.run_id, true
FROM (
    FROM neutron.runs JOIN (SELECT DISTINCT instrument, topic, source FROM neutron.logs) USING (instrument)
) r ASOF JOIN (
    FROM neutron.logs
    QUALIFY row_number() OVER (
        PARTITION BY instrument, topic, source, time ORDER BY update_id DESC, kafka_partition, kafka_offset DESC
    ) = 1
) l
    ON r.instrument = l.instrument AND r.topic = l.topic AND r.source = l.source AND r.start_time > l.time"""

PIXELS = """
SELECT r.run_name, g.* EXCLUDE (geometry_id), r.instrument, r.run_id
FROM neutron.runs r JOIN neutron.geometries g USING (geometry_id)"""

# The left joins repeat `run_name`, so that a filter on it reaches their right sides.
_BINNED_EVENTS = f"""
SELECT e.run_name, coalesce(p.period, 0) AS period, CASE WHEN e.is_monitor THEN e.source END AS monitor,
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
    SELECT run_id, run_name, instrument, pixel_id, spectrum FROM neutron.pixels
    WHERE NOT is_monitor AND instrument IN (SELECT instrument FROM neutron.streams WHERE ids_are_detectors)
) m ON m.instrument = e.instrument AND m.run_id = e.run_id AND m.run_name = e.run_name
    AND m.pixel_id = e.pixel_id"""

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
    message = "update_id, topic, kafka_partition, kafka_offset"
    return f"""
SELECT run_name, source, time, spectra[i % len(spectra) + 1] AS spectrum,
    corner[1] + i // len(spectra) AS bin, edges[1][bin + 1] AS x_low, edges[1][bin + 2] AS x_high,
    units[1] AS x_unit, counts[i + 1] AS counts, errors[i + 1] AS error, info, instrument, run_id{extra}
FROM (
    SELECT *, unnest(range(len(counts))) AS i FROM ({{stored}}) JOIN (
        SELECT {message}, run_name, run_id{extra} FROM ({messages})
        QUALIFY row_number() OVER (
            PARTITION BY {group}, source, corner
            ORDER BY least(time, sent_at) DESC, update_id DESC, kafka_offset DESC
        ) = 1
    ) USING ({message})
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
_HISTOGRAM_CHUNKS = _in_chunks(f"SELECT m.*, name, accumulation FROM {_shown('histogram_messages', 'histo')}")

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
SELECT name, run_name, 0, chunk, source, spectrum, bin, x_low, x_high, x_unit, counts, instrument
FROM ({_newest_bins(_HISTOGRAM_CHUNKS, "name, chunk", ", name, chunk")})"""
