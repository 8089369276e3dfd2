"""A picture of a query's result: lines, a track, or counts over two axes."""

import io
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from buslake.errors import SettingsError

Kind = Literal["lines", "track", "counts"]

MAX_SERIES = 24
_MAX_POINTS = 4000
_MAX_BINS = 512
_LATITUDES, _LONGITUDES = ("latitude", "lat"), ("longitude", "lon", "lng")


def guess_kind(rows: pa.Table) -> Kind:
    """A track if there is a position, counts if there are x and y and no time, and else lines."""
    names = [name.lower() for name in rows.column_names]
    if set(_LATITUDES) & set(names) and set(_LONGITUDES) & set(names):
        return "track"
    return "counts" if names[:2] == ["x", "y"] else "lines"


def picture(rows: pa.Table, kind: Kind, title: str = "", suffix: str = "png") -> bytes:
    """Lines take the first column as x; a track and counts take the first two numbers as x and y.

    Text columns divide lines and tracks into series. A third number is the weight of counts.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SettingsError("pictures need buslake's plot extra: pip install '.[plot]'") from None
    numbers = [field.name for field in rows.schema if _is_number(field.type)]
    if not rows.num_rows or len(set(rows.column_names)) < rows.num_columns:
        raise SettingsError("to be plotted, a result needs rows, and columns with different names")
    figure = Figure(figsize=(9, 5), dpi=110, layout="compressed")
    axes = figure.subplots()
    x, y = {"lines": _lines, "track": _track, "counts": _counts}[kind](axes, rows, numbers)
    axes.set(title=_plain(title), xlabel=_plain(x), ylabel=_plain(y))
    if len(axes.lines) > 1:
        figure.legend(
            list(axes.lines),
            [str(line.get_gid()) for line in axes.lines],
            loc="outside right upper",
            frameon=False,
        )
    if suffix not in figure.canvas.get_supported_filetypes():
        raise SettingsError(f"cannot write a .{suffix} picture; use .png, .svg or .pdf")
    figure.savefig(output := io.BytesIO(), format=suffix)
    return output.getvalue()


def _plain(text: str) -> str:
    """Keeps matplotlib from reading a name as mathematics."""
    return text.replace("$", r"\$")


def _is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def _values(rows: pa.Table, name: str) -> NDArray[Any]:
    column = rows[name]
    return np.asarray(column.cast(pa.float64(), safe=False) if _is_number(column.type) else column)


def _series(rows: pa.Table) -> list[tuple[str, pa.Table]]:
    labels = [f.name for f in rows.schema if pa.types.is_string(f.type) and f.name != "date_created"]
    if not labels:
        return [("", rows)]
    numbered = rows.select(labels).append_column("\0row", pa.array(np.arange(rows.num_rows)))
    groups = numbered.group_by(labels, use_threads=False).aggregate([("\0row", "list")])
    if groups.num_rows > MAX_SERIES:
        raise SettingsError(f"{', '.join(labels)} divide the rows into more than {MAX_SERIES} series")
    names = (" ".join(map(str, row.values())) for row in groups.select(labels).to_pylist())
    return sorted(
        ((name, rows.take(members.values)) for name, members in zip(names, groups.columns[-1], strict=True)),
        key=lambda s: s[0],
    )


def _lines(axes: Any, rows: pa.Table, numbers: list[str]) -> tuple[str, str]:
    from matplotlib import dates

    x = next((f.name for f in rows.schema if _is_number(f.type) or pa.types.is_temporal(f.type)), "")
    if not (ys := [name for name in numbers if name != x]):
        raise SettingsError("lines need a time or a number for x, and then at least one number")
    for label, part in _series(rows.sort_by(x)):
        for y in ys:
            values = _values(part, y)
            shown = _extremes(values)
            name = f"{label} {y}" if label and len(ys) > 1 else label or y
            axes.plot(_values(part, x)[shown], values[shown], linewidth=1, gid=_plain(name))
    if pa.types.is_temporal(rows[x].type):
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.grid(alpha=0.3)
    return x, ys[0] if len(ys) == 1 else ""


def _extremes(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The points to draw. Of a long series, the least and greatest of each stretch, so that no peak is lost."""
    present = np.flatnonzero(~np.isnan(values))
    if len(present) <= 2 * _MAX_POINTS:
        return present
    size = -(-len(present) // _MAX_POINTS)
    stretches = np.pad(present, (0, -len(present) % size), "edge").reshape(-1, size)
    picks = np.stack([values[stretches].argmin(1), values[stretches].argmax(1)], 1)
    return np.unique(np.take_along_axis(stretches, picks, 1))


def _axes(numbers: list[str]) -> tuple[str, str]:
    if len(numbers) < 2:
        raise SettingsError("a track or counts need two numbers, for x and y")
    east, north = ([n for n in numbers if n.lower() in names] for names in (_LONGITUDES, _LATITUDES))
    return (east[0], north[0]) if east and north else (numbers[0], numbers[1])


def _track(axes: Any, rows: pa.Table, numbers: list[str]) -> tuple[str, str]:
    x, y = _axes(numbers)
    for label, part in _series(rows):
        axes.plot(_values(part, x), _values(part, y), linewidth=1, gid=_plain(label))
    latitude = np.clip(np.mean(axes.get_ylim()), -85, 85) if y.lower() in _LATITUDES else 0
    axes.set_aspect(1 / np.cos(np.radians(latitude)), adjustable="datalim")
    axes.grid(alpha=0.3)
    return x, y


def _counts(axes: Any, rows: pa.Table, numbers: list[str]) -> tuple[str, str]:
    x, y = _axes(numbers)
    weight = next((name for name in numbers if name not in (x, y)), None)
    points = np.array(
        [_values(rows, x), _values(rows, y), _values(rows, weight) if weight else np.ones(rows.num_rows)]
    )
    points = points[:, np.isfinite(points).all(axis=0)]
    if not points.size:
        raise SettingsError(f"every row lacks {x} or {y}")
    edges = [_edges(points[0]), _edges(points[1])]
    counts = np.histogram2d(points[0], points[1], edges, weights=points[2])[0]
    mesh = axes.pcolormesh(*edges, np.ma.masked_equal(counts.T, 0), rasterized=True)
    if 0.5 <= np.ptp(edges[0]) / np.ptp(edges[1]) <= 2:  # as on a detector, where a ring should be round
        axes.set_aspect("equal")
    axes.figure.colorbar(mesh, label=_plain(weight or "rows"))
    return x, y


def _edges(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A bin for each value where there are few, as for a detector's pixels, and else equal bins."""
    distinct = np.unique(values.astype(np.float32)).astype(np.float64)
    if len(distinct) > _MAX_BINS:
        return np.linspace(values.min(), values.max(), _MAX_BINS // 4 + 1)
    half = np.diff(distinct) / 2 if len(distinct) > 1 else np.array([max(0.5, abs(distinct[0]) / 1e6)])
    return np.concatenate(
        [distinct[:1] - half[0], distinct[:-1] + half[: len(distinct) - 1], distinct[-1:] + half[-1]]
    )
