"""A run's sample logs and chopper times, and the charge and period of its frames."""

from collections import defaultdict
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from buslake.errors import BadInputError
from buslake.neutron.export import hdf
from buslake.neutron.export.run import ExportedRun, Frames, as_numpy

MAX_PERIODS = 1_000_000
_SEVERITIES = ["MINOR", "MAJOR", "INVALID"]
"""They count from 1, as in al00."""
_BATCH_BYTES = 8 << 20
_BATCH_ROWS = (1 << 16, 1 << 12, 1 << 8, 1 << 4)


def write_frame_logs(run: ExportedRun, frames: Frames, entry: h5py.Group) -> None:
    """Charge and periods, under the names that Mantid reads. Its periods count from 1."""
    logs, periods = hdf.group(entry, "framelog", "NXcollection"), hdf.group(entry, "periods", "IXperiods")
    seconds = hdf.seconds_after(run.start_ns, frames.times_ns)
    count = max(run.n_periods, int(frames.periods.max(initial=0)) + 1)
    if count > MAX_PERIODS:
        raise BadInputError(f"the run has {count:,} periods, and the limit is {MAX_PERIODS:,}")

    def write_log(name: str, chosen: Any, values: NDArray[Any], units: str | None = None) -> None:
        log = hdf.group(logs, name, "NXlog")
        hdf.field(log, "time", seconds[chosen], units="s", start=hdf.iso_time(run.start_ns))
        hdf.field(log, "value", values[chosen], units=units)

    hdf.field(entry, "good_frames", len(seconds))
    hdf.field(entry, "raw_frames", len(seconds) + frames.vetoed)
    hdf.field(periods, "number", np.int32(count))
    hdf.field(periods, "good_frames", np.bincount(frames.periods, minlength=count))
    if len(seconds):
        write_log("period_log", ..., frames.periods.astype(np.int32) + 1)
    if (has_charge := ~np.isnan(frames.charges)).any():
        write_log("proton_charge", has_charge, frames.charges, "uAh")
        by_period = np.bincount(frames.periods[has_charge], frames.charges[has_charge], count)
        hdf.field(periods, "proton_charge", by_period, units="uAh")
        hdf.field(entry, "proton_charge", by_period.sum(), units="uAh")


def write_sample_logs(run: ExportedRun, entry: h5py.Group) -> int:
    """Write a log for each source, channel and unit, and return how many. Each begins with its value at the start."""
    logs = hdf.group(entry, "DASlogs", "NXcollection")
    run.connection.execute(
        f"""CREATE OR REPLACE TEMP TABLE log_values AS
        SELECT dense_rank() OVER (ORDER BY source, topic, channel, unit) - 1 AS number, source, channel, unit,
            time, value, value_array, value_text, kafka_offset,
            coalesce(list_position({_SEVERITIES}, alarm_severity), 0)::SMALLINT AS severity
        FROM {run.rows_of("run_logs")}"""
    )
    outlines = run.fetch(
        """SELECT any_value(source), any_value(channel), any_value(unit), count(*), count(value) > 0,
            max(len(value_array)), max(strlen(value_text)), max(severity) > 0
        FROM log_values GROUP BY number ORDER BY number"""
    )
    by_batch_rows = defaultdict(list)  # so that one wide log does not slow the others down
    for number, (*_, width, text_size, _) in enumerate(outlines):
        fitting = _BATCH_BYTES // (8 * (width or 1) + (text_size or 0))
        by_batch_rows[next((rows for rows in _BATCH_ROWS if rows <= fitting), 1)].append(number)
    for batch_rows, numbers in by_batch_rows.items():
        in_order = (
            "SELECT number, epoch_ns(time) AS time_ns, coalesce(value, 'NaN') AS single, severity, "
            "coalesce(value_array, [value]) AS numbers, coalesce(value_text, '') AS text "
            f"FROM log_values WHERE number IN (SELECT unnest({numbers})) ORDER BY number, time, kafka_offset"
        )
        for number, rows, batch in run.stream(in_order, batch_rows):
            if not rows.start:
                log = _Log(run.start_ns, logs, entry["framelog"], *outlines[number])
            log.write(rows, batch)
    run.connection.execute("DROP TABLE log_values")
    return len(outlines)


class _Log:
    """One NXlog. Arrays of unequal lengths are padded with NaN, and text beside numbers goes to `value_text`."""

    def __init__(
        self,
        start_ns: int,
        logs: h5py.Group,
        frame_logs: h5py.Group,
        source: str | None,
        channel: int | None,
        unit: str | None,
        count: int,
        has_numbers: bool,
        width: int | None,
        text_size: int | None,
        has_alarms: bool,
    ) -> None:
        self._start_ns = start_ns
        name = f"{source or ''}_{channel}" if channel else source or ""
        log = hdf.group(logs, hdf.free_name(name, logs, frame_logs), "NXlog")  # Mantid puts both in one list
        log.attrs["source"] = (source or "").replace("\0", "")
        self._time = hdf.empty_field(log, "time", (count,), "f8", units="s", start=hdf.iso_time(start_ns))
        self._numbers = self._text = self._severity = self._valid = None
        if has_numbers or width or text_size is None:
            shape = (count, width) if width else (count,)
            self._numbers = hdf.empty_field(log, "value", shape, "f8", units=unit)
        if text_size is not None:
            text_name = "value" if self._numbers is None else "value_text"
            self._text = hdf.empty_field(log, text_name, (count,), hdf.text_type(text_size))
        if has_alarms:
            log["alarm_time"] = self._time
            self._severity = hdf.empty_field(log, "alarm_severity", (count,), "i2")
            self._valid = hdf.empty_field(log, "value_valid", (count,), "i4")
        if width:  # scippnexus cannot guess the axes where there are as many times as columns
            log.attrs["axes"] = ["time", "."]
            log.attrs.update({f"{name}_indices": 0 for name in ("value_valid", "value_text") if name in log})

    def write(self, rows: slice, batch: pa.RecordBatch) -> None:
        self._time[rows] = hdf.seconds_after(self._start_ns, as_numpy(batch["time_ns"]))
        if self._numbers is not None and self._numbers.ndim == 1:
            self._numbers[rows] = as_numpy(batch["single"])
        elif self._numbers is not None:
            width = self._numbers.shape[1]
            padded = pc.list_slice(batch["numbers"], 0, width, return_fixed_size_list=True).flatten()
            self._numbers[rows] = padded.to_numpy(zero_copy_only=False).reshape(-1, width)
        if self._text is not None:
            self._text[rows] = np.array(batch["text"].cast(pa.binary()).to_pylist(), self._text.dtype)
        if self._severity is not None and self._valid is not None:
            severities = self._severity[rows] = as_numpy(batch["severity"])
            self._valid[rows] = (severities < len(_SEVERITIES)).astype(np.int32)


def write_choppers(run: ExportedRun, instrument: h5py.Group) -> None:
    choppers = run.rows_of("choppers")
    sizes = run.fetch(f"SELECT source, count(*) FROM {choppers} GROUP BY source ORDER BY source")
    times = []
    for source, count in sizes:
        chopper = hdf.group(instrument, hdf.free_name(source, instrument), "NXdisk_chopper")
        log = hdf.group(chopper, "top_dead_center", "NXlog")
        times.append(hdf.empty_field(log, "time", (count,), "u8", units="ns", start=hdf.EPOCH))
    in_order = (
        f"SELECT dense_rank() OVER (ORDER BY source) - 1 AS number, epoch_ns(time) AS ns FROM {choppers}"
    )
    for number, rows, batch in run.stream(f"{in_order} ORDER BY ALL"):
        times[number][rows] = as_numpy(batch["ns"])
