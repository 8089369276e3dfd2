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


class _Histogram(NamedTuple):
    periods: Integers
    spectra: Integers
    x: Floats
    """Edges, or else a point for each bin."""
    unit: str | None
    values: dict[str, Floats]
    """`data`, and perhaps `errors`, by period, spectrum and bin. They are NaN where no slice was sent."""


def hold_histograms(run: ExportedRun) -> dict[str, bool]:
    """Copy their bins into a temporary table. Returns the sources, and whether each sounds like a monitor."""
    run.connection.execute(
        "CREATE OR REPLACE TEMP TABLE held_bins AS "
        f"SELECT source, period, spectrum, bin, x_low, x_high, x_unit, counts, error FROM {run.rows_of('histograms')}"
    )
    sources = run.fetch(
        "SELECT source, bool_or(source || topic ILIKE '%monitor%') "
        f"FROM {run.rows_of('histogram_messages')} GROUP BY source ORDER BY source"
    )
    return dict(sources)


def write_histograms(
    run: ExportedRun, sources: dict[str, bool], entry: h5py.Group, monitors: Monitors
) -> None:
    """Write those that are held. A monitor that has events keeps to those."""
    by_source = {monitor.source: monitor for monitor in monitors.of_geometry}
    by_id = {monitor.event_id: monitor for monitor in monitors.of_geometry}
    others = hdf.group(entry, hdf.free_name("histograms", entry), "NXcollection")
    for source, sounds_like_monitor in sources.items():
        histogram = _read(run, source)
        spectra = histogram.spectra.tolist()
        if source in by_source and len(spectra) == 1:
            counted_by = [by_source[source]]
        elif sounds_like_monitor and len(spectra) <= _MONITOR_SPECTRA:
            names = [source] if len(spectra) == 1 else [f"{source}_{spectrum}" for spectrum in spectra]
            stated = by_id if spectra[0] > 0 else {}  # spectra that count from 0 are only places in the array
            counted_by = [stated.get(s) or Monitor(n, n) for s, n in zip(spectra, names, strict=True)]
        else:
            counted_by = []
        if counted_by and not any(map(monitors.has_data, counted_by)):
            for index, monitor in enumerate(counted_by):
                _write(monitors.group_for_data(monitor), histogram, spectrum_index=index)
        else:
            _write(hdf.group(others, hdf.free_name(source, others), "NXdata"), histogram)


def _read(run: ExportedRun, source: str) -> _Histogram:
    bins = f"held_bins WHERE source = {sql_text(source)}"
    ((periods, spectra, last, unit, has_errors, has_points),) = run.fetch(
        "SELECT list(DISTINCT period), list(DISTINCT spectrum), max(bin), any_value(x_unit), count(error) > 0, "
        f"bool_and(x_low = x_high) FROM {bins}"
    )
    periods, spectra, shape = np.sort(periods), np.sort(spectra), (len(periods), len(spectra), last + 1)
    if np.prod(shape, dtype=float) > MAX_BINS:
        raise BadInputError(f"the histogram {source!r} has more bins than the limit of {MAX_BINS:,}")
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
    return _Histogram(periods, spectra, x[1:] if has_points else x, unit or None, values)


def _write(group: h5py.Group, histogram: _Histogram, spectrum_index: int | None = None) -> None:
    """Write all spectra, or a monitor's one. Mantid takes the times of flight to be microseconds."""
    axes = ["period_index", "spectrum_index", "x"]
    unit = histogram.unit or ""
    if scale := _MICROSECONDS.get(unit) or _MICROSECONDS.get(unit.lower().removesuffix("s")):
        axes[2] = "time_of_flight"
        hdf.field(group, "time_of_flight", histogram.x * scale, units="us")
    elif not np.isnan(histogram.x).all():
        hdf.field(group, "x", histogram.x, units=histogram.unit)
    hdf.field(group, "period_index", histogram.periods.astype(np.int32) + 1)
    if spectrum_index is None:
        hdf.field(group, "spectrum_index", histogram.spectra)
    else:
        del axes[1]
    for name, values in histogram.values.items():
        hdf.field(
            group, name, values if spectrum_index is None else values[:, spectrum_index], units="counts"
        )
    group.attrs.update(signal="data", axes=axes)
