"""A run's newest histograms: those of monitors in their groups, and the others under `/entry/histograms`."""

from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from buslake.errors import BadInputError
from buslake.kernels import Integers
from buslake.neutron.export import hdf
from buslake.neutron.export.monitors import Monitor, Monitors
from buslake.neutron.export.run import ExportedRun, sql_text

MAX_BINS = 1 << 27
_MONITOR_SPECTRA = 64
"""A histogram with more spectra is an image, even if a monitor sends it."""
_MICROSECONDS = {"ns": 1e-3, "us": 1, "µs": 1, "μs": 1, "ms": 1e3, "s": 1e6}
_MICROSECONDS |= {"nanosecond": 1e-3, "microsecond": 1, "millisecond": 1e3, "second": 1e6}

Floats = NDArray[np.float64]


class Sender(NamedTuple):
    source: str
    topic: str
    sounds_like_monitor: bool
    unit: str
    """Of the values."""
    da00_messages: int


class _Histogram(NamedTuple):
    periods: Integers
    spectra: Integers
    x: Floats
    """Edges, or else a point for each bin."""
    x_unit: str | None
    unit: str
    values: dict[str, Floats]
    """`data`, and perhaps `errors`, by period, spectrum and bin. They are NaN where no slice was sent."""


def hold_histograms(run: ExportedRun) -> list[Sender]:
    """Copy their bins into a temporary table, and say who sent them."""
    run.connection.execute(
        "CREATE OR REPLACE TEMP TABLE held_bins AS "
        "SELECT source, topic, period, spectrum, bin, x_low, x_high, x_unit, counts, error "
        f"FROM {run.rows_of('histograms')}"
    )
    rows = run.fetch(
        f"""SELECT source, topic, source || topic ILIKE '%monitor%' AS sounds_like_monitor,
            coalesce(nullif(arg_max(if(schema_id = 'da00', info, NULL), time) ->> '$.signal.unit', ''), 'counts'),
            count(*) FILTER (schema_id = 'da00')
        FROM {run.rows_of("histogram_messages")} GROUP BY source, topic
        ORDER BY source, sounds_like_monitor DESC, topic"""
    )
    return [Sender(*row) for row in rows]


def write_histograms(run: ExportedRun, senders: list[Sender], entry: h5py.Group, monitors: Monitors) -> None:
    """Write those that are held. A monitor that has events keeps to those."""
    of_monitors = {monitor.source for monitor in monitors.of_geometry}
    others = hdf.group(entry, hdf.free_name("histograms", entry), "NXcollection")
    for sender in senders:
        source, histogram = sender.source, _read(run, sender)
        spectra = histogram.spectra.tolist()
        if source in monitors.by_source and len(spectra) == 1:
            counted_by = [monitors.by_source[source]]
        elif (sender.sounds_like_monitor or source in of_monitors) and len(spectra) <= _MONITOR_SPECTRA:
            names = [source] if len(spectra) == 1 else [f"{source}_{spectrum}" for spectrum in spectra]
            # Spectra that count from 0 are only places in the array.
            stated = monitors.by_id if spectra[0] > 0 else {}
            counted_by = [stated.get(s) or Monitor(n, n) for s, n in zip(spectra, names, strict=True)]
        else:
            counted_by = []
        if counted_by and not any(map(monitors.has_data, counted_by)):
            for index, monitor in enumerate(counted_by):
                _write(monitors.group_for_data(monitor), histogram, spectrum_index=index)
        else:
            _write(hdf.group(others, hdf.free_name(source, others), "NXdata"), histogram)


def _read(run: ExportedRun, sender: Sender) -> _Histogram:
    bins = f"held_bins WHERE source = {sql_text(sender.source)} AND topic = {sql_text(sender.topic)}"
    ((periods, spectra, last, unit, has_errors, has_points),) = run.fetch(
        "SELECT list(DISTINCT period), list(DISTINCT spectrum), max(bin), any_value(x_unit), count(error) > 0, "
        f"bool_and(x_low = x_high) FROM {bins}"
    )
    periods, spectra, shape = np.sort(periods), np.sort(spectra), (len(periods), len(spectra), last + 1)
    if np.prod(shape, dtype=float) > MAX_BINS:
        raise BadInputError(f"the histogram {sender.source!r} has more bins than the limit of {MAX_BINS:,}")
    x = np.full(last + 2, np.nan)
    values = {name: np.full(shape, np.nan) for name in ("data", "errors")[: 1 + has_errors]}
    rows = f"SELECT 0 AS number, period, spectrum, bin, x_low, x_high, counts AS data, error AS errors FROM {bins}"
    for *_, batch in run.stream(rows):
        column = {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.column_names}
        x[column["bin"]] = column["x_low"]
        x[column["bin"] + 1] = column["x_high"]
        places = (
            periods.searchsorted(column["period"]),
            spectra.searchsorted(column["spectrum"]),
            column["bin"],
        )
        for name, array in values.items():
            array[places] = column[name]
    return _Histogram(periods, spectra, x[1:] if has_points else x, unit or None, sender.unit, values)


def _write(group: h5py.Group, histogram: _Histogram, spectrum_index: int | None = None) -> None:
    """Write all spectra, or a monitor's one. Mantid takes the times of flight to be microseconds."""
    axes = ["period_index", "spectrum_index", "x"]
    unit = histogram.x_unit or ""
    if scale := _MICROSECONDS.get(unit) or _MICROSECONDS.get(unit.lower().removesuffix("s")):
        axes[2] = "time_of_flight"
        hdf.field(group, "time_of_flight", histogram.x * scale, units="us")
    elif not np.isnan(histogram.x).all():
        hdf.field(group, "x", histogram.x, units=histogram.x_unit)
    hdf.field(group, "period_index", histogram.periods.astype(np.int32) + 1)
    if spectrum_index is None:
        hdf.field(group, "spectrum_index", histogram.spectra)
    else:
        del axes[1]
    for name, values in histogram.values.items():
        chosen = values if spectrum_index is None else values[:, spectrum_index]
        hdf.field(group, name, chosen, units=histogram.unit)
    group.attrs.update(signal="data", axes=axes)
