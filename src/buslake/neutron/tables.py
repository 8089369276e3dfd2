"""The stored tables: each one's folder and columns, declared once for writers and for SQL."""

from collections.abc import Mapping
from dataclasses import dataclass

LAST_TIME_NS = 9_200_000_000 * 10**9
"""Times are signed 64-bit nanoseconds, which end in 2262. This is a little before."""
MINUTE_NS = 60 * 10**9


@dataclass(frozen=True, eq=False)
class StoredTable:
    name: str
    columns: Mapping[str, str]
    """Names with their DuckDB types."""
    time_column: str | None = None

    @property
    def folder(self) -> str:
        return f"neutron/{self.name}"


def declared(text: str) -> dict[str, str]:
    """Columns from a list as in CREATE TABLE."""
    return dict(column.split() for column in text.split(","))


_UPDATE = "instrument VARCHAR, update_id BIGINT"
_MESSAGE = f"topic VARCHAR, kafka_partition INTEGER, kafka_offset BIGINT, schema_id VARCHAR, {_UPDATE}"
MESSAGE_KEY = "update_id, topic, kafka_partition, kafka_offset"
"""The columns that tell one stored message from every other."""

EVENTS = StoredTable(
    "events",
    declared(
        "source VARCHAR, pulse_time TIMESTAMP_NS, tof_ns BIGINT, pixel_id BIGINT, is_monitor BOOLEAN,"
        + _UPDATE
    ),
    "pulse_time",
)
PULSE_MESSAGES = StoredTable(
    "pulse_messages",
    declared(
        "source VARCHAR, pulse_time TIMESTAMP_NS, events BIGINT, is_monitor BOOLEAN, period BIGINT,"
        f"proton_charge DOUBLE, vetos BIGINT, running BOOLEAN, message_id BIGINT, {_MESSAGE},"
        "lowest_id BIGINT, highest_id BIGINT"
    ),
    "pulse_time",
)
LOGS = StoredTable(
    "logs",
    declared(
        "source VARCHAR, time TIMESTAMP_NS, value DOUBLE, value_array DOUBLE[], value_text VARCHAR,"
        f"alarm_status VARCHAR, alarm_severity VARCHAR, {_MESSAGE}, channel INTEGER"
    ),
    "time",
)
CHOPPERS = StoredTable(
    "choppers", declared(f"source VARCHAR, time TIMESTAMP_NS, sequence_counter UBIGINT, {_MESSAGE}"), "time"
)
HISTOGRAM_MESSAGES = StoredTable(
    "histogram_messages",
    declared(
        "source VARCHAR, time TIMESTAMP_NS, sent_at TIMESTAMP_NS, shape BIGINT[], corner BIGINT[],"
        "labels VARCHAR[], units VARCHAR[], edges DOUBLE[][], spectra BIGINT[], counts DOUBLE[],"
        f"errors DOUBLE[], info VARCHAR, {_MESSAGE}, periods BIGINT[]"
    ),
    "time",
)
IMAGES = StoredTable(
    "images",
    declared(
        "source VARCHAR, time TIMESTAMP_NS, image_id BIGINT, shape BIGINT[], pixels DOUBLE[], text VARCHAR,"
        f"attributes VARCHAR, {_MESSAGE}"
    ),
    "time",
)
ALARMS = StoredTable(
    "alarms",
    declared(
        f"source VARCHAR, time TIMESTAMP_NS, severity VARCHAR, status VARCHAR, message VARCHAR, {_MESSAGE}"
    ),
    "time",
)
CONNECTIONS = StoredTable(
    "connections",
    declared(f"source VARCHAR, time TIMESTAMP_NS, status VARCHAR, service_id VARCHAR, {_MESSAGE}"),
    "time",
)
LOG_UNITS = StoredTable(
    "log_units", declared(f"source VARCHAR, time TIMESTAMP_NS, unit VARCHAR, {_MESSAGE}"), "time"
)
VETO_MASKS = StoredTable(
    "veto_masks", declared(f"time TIMESTAMP_NS, mask BIGINT, names VARCHAR[], {_MESSAGE}"), "time"
)
SPECTRUM_MAPS = StoredTable(
    "spectrum_maps",
    declared(f"time TIMESTAMP_NS, spectra BIGINT[], detectors BIGINT[], entries BIGINT, {_MESSAGE}"),
    "time",
)
RAW_MESSAGES = StoredTable(
    "raw_messages", declared(f"sent_at TIMESTAMP_NS, payload BLOB, {_MESSAGE}"), "sent_at"
)
GAPS = StoredTable(
    "gaps",
    declared(
        "topic VARCHAR, kafka_partition INTEGER, first_offset BIGINT, messages BIGINT, reason VARCHAR,"
        f"noticed_at TIMESTAMP_NS, {_UPDATE}"
    ),
)
UPDATES = StoredTable(
    "updates",
    declared(
        "chunk BIGINT, committed_at TIMESTAMP_NS, messages BIGINT, events BIGINT, pulse_minutes BIGINT[],"
        + _UPDATE
    ),
)
RUNS = StoredTable(
    "runs",
    declared(
        "run_name VARCHAR, start_time TIMESTAMP_NS, stop_time TIMESTAMP_NS, end_time TIMESTAMP_NS,"
        "finished BOOLEAN, job_id VARCHAR, n_periods BIGINT, geometry VARCHAR, geometry_note VARCHAR,"
        "geometry_id VARCHAR, components VARCHAR, instrument VARCHAR, run_id VARCHAR"
    ),
)
RUN_STARTS = StoredTable(
    "run_starts",
    declared(
        "instrument_name VARCHAR, filename VARCHAR, metadata VARCHAR, nexus_structure VARCHAR, idf VARCHAR,"
        "instrument VARCHAR, run_id VARCHAR"
    ),
)
GEOMETRIES = StoredTable(
    "geometries",
    declared(
        "pixel_id BIGINT, x DOUBLE, y DOUBLE, z DOUBLE, spectrum BIGINT, component VARCHAR,"
        "is_monitor BOOLEAN, shape VARCHAR, shape_json VARCHAR, geometry_id VARCHAR"
    ),
)
STANDING = (ALARMS, CONNECTIONS, LOG_UNITS, VETO_MASKS, SPECTRUM_MAPS)
"""The tables in which a row holds until the next, or the next of its source."""
OF_MESSAGES = (EVENTS, PULSE_MESSAGES, LOGS, CHOPPERS, HISTOGRAM_MESSAGES, IMAGES, *STANDING, RAW_MESSAGES)
"""The tables whose rows come from the messages of an update."""
