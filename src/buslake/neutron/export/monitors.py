"""A run's NXmonitor groups. Mantid looks for their positions in the instrument, and for their data under the entry."""

from collections import Counter
from typing import NamedTuple

import h5py
import numpy as np

from buslake.neutron.export import hdf
from buslake.neutron.export.run import ExportedRun


class Monitor(NamedTuple):
    name: str
    source: str
    """That of its stream, or its name if the geometry gives it no stream."""
    pixel_id: int | None = None
    event_id: int | None = None
    """The id that stands for it in events, which is its spectrum number if they hold those."""
    position: tuple[float | None, ...] = (None,)


class Monitors:
    def __init__(self, run: ExportedRun, entry: h5py.Group) -> None:
        self._entry = entry
        self._groups: dict[Monitor, h5py.Group] = {}
        self._with_data: set[Monitor] = set()
        rows = run.fetch(
            f"SELECT DISTINCT coalesce(c.name, 'monitor'), coalesce(c.source, c.name, ''), c.pixel_id, "
            f"p.{'spectrum' if run.has_spectra else 'pixel_id'}, (c.x, c.y, c.z) "
            f"FROM {run.rows_of('components')} c LEFT JOIN {run.rows_of('pixels')} p "
            "ON p.is_monitor AND p.pixel_id = c.pixel_id WHERE kind = 'monitor' ORDER BY 3, 1"
        )
        self.of_geometry = [Monitor(*row) for row in rows]
        sharing = Counter(monitor.source for monitor in self.of_geometry)
        self.by_source = {m.source: m for m in self.of_geometry if sharing[m.source] == 1}
        """Monitors that share a source are not here, since only their ids tell them apart."""
        by_name = sorted(self.of_geometry, key=lambda monitor: monitor.name, reverse=True)
        self.by_id = {monitor.event_id: monitor for monitor in by_name if monitor.event_id is not None}
        """A spectrum of several monitors goes to the first by name, as in `neutron.events`."""
        for monitor in self.of_geometry:
            self._create(monitor)

    def has_data(self, monitor: Monitor) -> bool:
        return monitor in self._with_data

    def group_for_data(self, monitor: Monitor) -> h5py.Group:
        if monitor not in self._groups:
            self._create(monitor)
        self._with_data.add(monitor)
        self._entry[hdf.free_name(monitor.name, self._entry)] = self._groups[monitor]
        return self._groups[monitor]

    def finish(self) -> None:
        """scippnexus warns of a monitor that has neither events nor `data`."""
        for monitor in self._groups.keys() - self._with_data:
            hdf.field(self._groups[monitor], "data", np.zeros(0), units="counts")

    def _create(self, monitor: Monitor) -> None:
        """Mantid needs an id. A monitor that has none gets a negative one, as at the SNS."""
        instrument = self._entry["instrument"]
        group = self._groups[monitor] = hdf.group(
            instrument, hdf.free_name(monitor.name, instrument), "NXmonitor"
        )
        number = -len(self._groups) if monitor.pixel_id is None else monitor.pixel_id
        spectrum = abs(number) if monitor.event_id is None else monitor.event_id
        for name, value in (
            ("detector_id", number),
            ("monitor_number", number),
            ("spectrum_index", spectrum),
        ):
            hdf.field(group, name, np.int64(value).astype(np.int32))
        hdf.place(group, monitor.position)
