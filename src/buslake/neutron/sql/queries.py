"""The SQL that places rows in their runs, and flags monitors and vetoes. `{stored}` stands for a table's files."""

from buslake.neutron.tables import MINUTE_NS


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
    ) LEFT JOIN neutron.declared_sources USING (instrument, run_id) {lookups}
) w ON stored.update_id = w.update_id AND epoch_ns(stored.pulse_time) // {MINUTE_NS} = w.minute
    AND epoch_ns(stored.pulse_time) >= w.since_ns AND epoch_ns(stored.pulse_time) < w.until_ns"""


RUNS = """
SELECT stored.* EXCLUDE (components) REPLACE (f.run_name AS run_name), f.complete
FROM ({stored}) stored JOIN neutron.run_facts f USING (instrument, run_id)"""

_VETOED = """
SELECT DISTINCT p.run_name, p.instrument, p.pulse_time FROM (FROM neutron.pulse_messages WHERE vetos <> 0) p
ASOF LEFT JOIN (SELECT instrument, time, arg_max(mask, kafka_offset) AS mask FROM neutron.veto_masks GROUP BY ALL) m
    ON p.instrument = m.instrument AND p.pulse_time >= m.time
WHERE p.vetos & coalesce(m.mask, -1) <> 0"""

# This join and those like it repeat `run_name`, so that a filter on it reaches their right sides.
_JOIN_VETOED = f"""LEFT JOIN ({_VETOED}) v
    ON v.pulse_time = e.pulse_time AND v.instrument = e.instrument AND v.run_name IS NOT DISTINCT FROM e.run_name"""

# A run's sources come along as text, which the join need not copy, and which few events get as far as.
# Another join would cost every query, since DuckDB drops only the columns that are not asked for.
_LISTED = "',' || hex(source) || ','"
_BY_SOURCE = f"""(is_monitor OR CASE
    WHEN contains(lower(source), 'monitor') THEN contains(w.detectors, {_LISTED}) IS NOT TRUE
    WHEN {{in_any_run}} THEN contains(w.monitors, {_LISTED}) END IS TRUE)"""
_BY_ID = "CASE WHEN pixel_id BETWEEN w.lowest AND w.highest THEN w.names ->> pixel_id::VARCHAR END"
_JOIN_MONITOR_IDS = """LEFT JOIN (
    SELECT run_name, instrument, run_id, json_group_object(id, monitor) AS names, min(id) AS lowest,
        max(id) AS highest
    FROM neutron.monitor_ids WHERE id IS NOT NULL GROUP BY ALL
) USING (run_name, instrument, run_id)"""
_PLACED_EVENTS = _run_by_update(
    f"{_BY_SOURCE} OR {_BY_ID} IS NOT NULL",
    f", if({_BY_SOURCE}, source, {_BY_ID}) AS monitor",
    _JOIN_MONITOR_IDS,
)

PULSE_MESSAGES = _run_by_update(_BY_SOURCE)
EVENTS = f"SELECT e.*, v.pulse_time IS NOT NULL AS vetoed FROM ({_PLACED_EVENTS}) e {_JOIN_VETOED}"

# Events are read only for messages whose ids enclose a monitor's, or were stored without those bounds.
_MONITOR_EVENTS_BY_ID = """
SELECT p.run_name, p.instrument, pulse_time, count(*) AS events FROM ({stored}) JOIN (
    SELECT DISTINCT run_name, instrument, update_id, pulse_time, source, id AS pixel_id, is_monitor
    FROM neutron.pulse_messages JOIN neutron.monitor_ids USING (run_name, instrument, run_id)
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


def run_by_time(with_grace: bool) -> str:
    """SQL that gives each row its run by an ASOF join, for tables whose times in one update lie far apart."""
    return f"""
SELECT w.run_name, stored.*, w.run_id FROM ({{stored}}) stored
ASOF JOIN (FROM neutron.run_windows WHERE with_grace = {with_grace}) w
    ON stored.instrument = w.instrument AND epoch_ns(stored.time) >= w.since_ns"""
