"""The SQL of the views that count in bins. `{stored}` stands for the files of `histogram_messages`."""

from buslake.neutron.records import UPDATES_PER_STREAM
from buslake.neutron.tables import MESSAGE_KEY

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


def _newest_bins(messages: str, group: str, extra: str = "") -> str:
    """A row per bin of the newest message of each histogram, or slice of one, in each group.

    A message's time counts as no later than its Kafka timestamp, so that a wrong date cannot stay the
    newest. The choice is made without the arrays, which are then read for the chosen messages alone.
    """
    return f"""
SELECT run_name, source, time, spectra[i % len(spectra) + 1] AS spectrum,
    corner[1] + i // len(spectra) AS bin, edges[1][bin + 1] AS x_low,
    edges[1][bin + if(len(edges[1]) = shape[1], 1, 2)] AS x_high, units[1] AS x_unit, counts[i + 1] AS counts,
    errors[i + 1] AS error, info, instrument, run_id, coalesce(periods[i % len(spectra) + 1], 0) AS period,
    topic{extra}
FROM (
    SELECT *, unnest(range(len(counts))) AS i FROM ({{stored}}) JOIN (
        SELECT {MESSAGE_KEY}, run_name, run_id{extra} FROM ({messages})
        QUALIFY row_number() OVER (
            PARTITION BY {group}, topic, source, corner
            ORDER BY least(time, sent_at) DESC, kafka_offset DESC, update_id DESC
        ) = 1
    ) USING ({MESSAGE_KEY})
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
    f"""SELECT m.*, name, accumulation, {_IN_PERIODS} AS in_periods FROM {_shown("histogram_messages", "histo")}
    WHERE update_id // {UPDATES_PER_STREAM} IN (SELECT number FROM neutron.streams WHERE listener = 'histo')"""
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
