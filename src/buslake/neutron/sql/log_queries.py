"""The SQL that gives log values their alarms and units. `{stored}` stands for the files of `logs`."""

from buslake.neutron.sql.queries import run_by_time

# Each message changes only some of a log's state, and the rest is carried on. A unit that is first named
# after some values is theirs too.
LOG_STATES = """
SELECT instrument, source, time, last(severity IGNORE NULLS) OVER so_far AS severity,
    last(status IGNORE NULLS) OVER so_far AS status, last(message IGNORE NULLS) OVER so_far AS message,
    nullif(coalesce(
        last(unit IGNORE NULLS) OVER so_far, last(declared IGNORE NULLS) OVER so_far,
        first(coalesce(unit, declared) IGNORE NULLS) OVER ever
    ), '') AS unit
FROM (
    SELECT instrument, source, time, max(declared) AS declared,
        arg_max(COLUMNS(['severity', 'status', 'message', 'unit']), kafka_offset)
    FROM (
        FROM neutron.alarms UNION ALL BY NAME FROM neutron.log_units
        UNION ALL BY NAME
        SELECT instrument, source, make_timestamp_ns(since_ns) AS time, unit AS declared FROM neutron.declared_units
        UNION ALL BY NAME (
            SELECT instrument, source, make_timestamp_ns(0) AS time FROM neutron.log_units
            UNION SELECT instrument, source, make_timestamp_ns(0) FROM neutron.declared_units
        )
    ) GROUP BY instrument, source, time
)
WINDOW so_far AS (PARTITION BY instrument, source ORDER BY time),
    ever AS (PARTITION BY instrument, source ORDER BY time ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)"""

_PLACED = run_by_time(with_grace=False)

PLAIN_LOGS = f"SELECT *, NULL::VARCHAR AS alarm_message, NULL::VARCHAR AS unit FROM ({_PLACED})"
"""For a lake with no alarms and no units, where the join would cost a sort and find nothing."""

LOGS = f"""
SELECT l.* REPLACE (
    coalesce(l.alarm_status, s.status) AS alarm_status, coalesce(l.alarm_severity, s.severity) AS alarm_severity
), s.message AS alarm_message, s.unit
FROM ({_PLACED}) l ASOF LEFT JOIN neutron.log_states s
    ON l.instrument = s.instrument AND l.source = s.source AND l.time >= s.time"""

# Of several values with one time, the last to arrive is the one that a run starts with. It has the alarm
# of that moment, which may have been raised since.
RUN_LOGS = """
SELECT *, false AS before_start FROM neutron.logs WHERE run_id IS NOT NULL
UNION ALL BY NAME
SELECT r.run_name, l.* REPLACE (
    coalesce(s.status, l.alarm_status) AS alarm_status, coalesce(s.severity, l.alarm_severity) AS alarm_severity
), r.run_id, s.message AS alarm_message, own.unit, true AS before_start
FROM (
    FROM neutron.runs JOIN (SELECT DISTINCT instrument, topic, source, channel FROM ({stored})) USING (instrument)
) r ASOF JOIN (
    FROM ({stored}) QUALIFY row_number() OVER (
        PARTITION BY instrument, topic, source, channel, time
        ORDER BY kafka_partition, kafka_offset DESC, update_id DESC
    ) = 1
) l ON r.instrument = l.instrument AND r.topic = l.topic AND r.source = l.source
    AND r.channel IS NOT DISTINCT FROM l.channel AND r.start_time > l.time
ASOF LEFT JOIN neutron.log_states s ON r.instrument = s.instrument AND r.source = s.source AND r.start_time >= s.time
ASOF LEFT JOIN neutron.log_states own
    ON l.instrument = own.instrument AND l.source = own.source AND l.time >= own.time"""
