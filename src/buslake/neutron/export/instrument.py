"""A run's detectors, monitors, source and sample."""

from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from buslake.neutron.export import hdf
from buslake.neutron.export.run import ExportedRun
from buslake.neutron.export.slabs import Ids
from buslake.neutron.export.sorting import IdLabels

MAX_BANKS = 64
"""Each bank has an index of every frame, so more components than this are written as one."""
_AXES = {axis: f"{axis}_pixel_offset" for axis in "xyz"}


@dataclass(frozen=True)
class Monitor:
    name: str
    position: tuple[float, float, float] | None = None
    pixel_id: int | None = None
    event_id: int | None = None
    """The id that stands for it in events, which is its spectrum number if they hold those."""
    source: str | None = None


class Instrument:
    """Writes `/entry/instrument` and `/entry/sample`. Ids are those in the events, be they detectors or spectra."""

    def __init__(self, run: ExportedRun, entry: h5py.Group) -> None:
        self._run = run
        self._entry = entry
        self.group = hdf.group(entry, "instrument", "NXinstrument")
        self._monitor_groups: dict[Monitor, h5py.Group] = {}
        self._with_data: set[Monitor] = set()
        ((self._has_spectra,),) = run.fetch(
            f"SELECT count(*) > 0 FROM {run.rows_of('pixels')} WHERE spectrum IS DISTINCT FROM pixel_id "
            "AND instrument NOT IN (SELECT instrument FROM neutron.streams WHERE ids_are_detectors)"
        )
        self._id = "spectrum" if self._has_spectra else "pixel_id"
        hdf.field(self.group, "name", run.instrument)
        self._write_beamline()
        self._write_definition()
        self.monitors = self._read_monitors()
        """Those of the geometry."""
        for monitor in self.monitors:
            self._new_monitor(monitor)

    def write_banks(self, labels: IdLabels, first_label: int) -> tuple[list[h5py.Group], Ids]:
        """Write a detector for each component, and label its ids. Returns them, and the ids that have no position."""
        run, pixels = self._run, self._run.rows_of("pixels")
        rows = (
            f"SELECT spectrum AS id, component, x, y, z FROM {run.rows_of('spectrum_geometry')} JOIN "
            f"(SELECT spectrum, min(component) AS component FROM {pixels} GROUP BY ALL) USING (spectrum)"
            if self._has_spectra
            else f"SELECT pixel_id AS id, component, x, y, z FROM {pixels}"
        )
        run.connection.execute(
            "CREATE OR REPLACE TEMP TABLE bank_pixels AS "
            "SELECT * REPLACE (if(isfinite(x + y + z), coalesce(component, ''), NULL) AS component) "
            f"FROM ({rows} WHERE NOT is_monitor)"
        )
        sizes = dict(
            run.fetch(
                "SELECT component, count(*) FROM bank_pixels WHERE component NOTNULL GROUP BY 1 ORDER BY 1"
            )
        )
        number = "dense_rank() OVER (ORDER BY component) - 1"
        if len(sizes) > MAX_BANKS:
            sizes, number = {"detector": sum(sizes.values())}, "0"
        banks = [self._new_bank(name, size) for name, size in sizes.items()]
        written = [0] * len(banks)
        placed = (
            f"SELECT {number} AS number, id, x, y, z FROM bank_pixels WHERE component NOTNULL ORDER BY 1, 2"
        )
        for index, batch in run.stream(placed):
            ids = batch["id"].to_numpy()
            labels.add(ids.astype(np.uint32), first_label + index)
            part = slice(written[index], written[index] + len(ids))
            banks[index]["detector_number"][part] = ids.astype(np.int32)
            for axis, name in _AXES.items():
                banks[index][name][part] = batch[axis].to_numpy()
            written[index] = part.stop
        unplaced = run.connection.sql("SELECT id FROM bank_pixels WHERE component ISNULL").fetchnumpy()["id"]
        run.connection.execute("DROP TABLE bank_pixels")
        return banks, np.asarray(unplaced).astype(np.uint32)

    def new_unplaced_bank(self) -> h5py.Group:
        return hdf.group(self.group, hdf.free_name("unplaced", self.group), "NXdetector")

    def fill_unplaced_bank(self, bank: h5py.Group, ids: Ids) -> None:
        """Mantid needs offsets in every detector, and scippnexus drops the events of ids that are not listed."""
        hdf.field(bank, "detector_number", np.unique(ids.view(np.int32)))
        for name in _AXES.values():
            offsets = bank.create_dataset(name, bank["detector_number"].shape, "f8", fillvalue=np.nan)
            hdf.with_attributes(offsets, units="m")
        hdf.field(bank, "depends_on", ".")

    def group_with_data(self, monitor: Monitor) -> h5py.Group:
        """Mantid looks for a monitor's position in the instrument, and for its data under the entry."""
        made = self._monitor_groups.get(monitor) or self._new_monitor(monitor)
        if monitor not in self._with_data:
            self._with_data.add(monitor)
            self._entry[hdf.free_name(monitor.name, self._entry)] = made
        return made

    def _read_monitors(self) -> list[Monitor]:
        rows = self._run.fetch(
            f"SELECT DISTINCT c.name, c.x, c.y, c.z, c.pixel_id, p.{self._id}, c.source "
            f"FROM {self._run.rows_of('components')} c LEFT JOIN {self._run.rows_of('pixels')} p "
            "ON p.is_monitor AND p.pixel_id = c.pixel_id WHERE kind = 'monitor' ORDER BY c.pixel_id, c.name"
        )
        return [Monitor(name or "monitor", _position(x, y, z), *rest) for name, x, y, z, *rest in rows]

    def _new_monitor(self, monitor: Monitor) -> h5py.Group:
        """Mantid needs an id. One that has none gets a negative one, as at the SNS."""
        name = hdf.free_name(monitor.name, self.group)
        made = self._monitor_groups[monitor] = hdf.group(self.group, name, "NXmonitor")
        number = -len(self._monitor_groups) if monitor.pixel_id is None else monitor.pixel_id
        spectrum = abs(number) if monitor.event_id is None else monitor.event_id
        for key, value in {
            "detector_id": number,
            "monitor_number": number,
            "spectrum_index": spectrum,
        }.items():
            hdf.field(made, key, np.int64(value).astype(np.int32))
        if monitor.position:
            hdf.place(made, monitor.position)
        return made

    def _new_bank(self, component: str, size: int) -> h5py.Group:
        """Its offsets are positions in the instrument's frame."""
        bank = hdf.group(self.group, hdf.free_name(component, self.group), "NXdetector")
        hdf.field(bank, "local_name", component)
        hdf.empty_field(bank, "detector_number", (size,), np.int32)
        for name in _AXES.values():
            hdf.empty_field(bank, name, (size,), np.float64, units="m")
        hdf.field(bank, "depends_on", ".")
        return bank

    def _write_beamline(self) -> None:
        parts = {
            "source": hdf.group(self.group, "source", "NXsource"),
            "sample": hdf.group(self._entry, "sample", "NXsample"),
        }
        rows = self._run.fetch(f"SELECT kind, name, x, y, z FROM {self._run.rows_of('components')}")
        for kind, name, *coordinates in rows:
            if (part := parts.pop(kind, None)) is not None:
                hdf.field(part, "name", name or kind)
                if position := _position(*coordinates):
                    hdf.place(part, position)

    def _write_definition(self) -> None:
        """The texts that the positions were worked out from. They also hold the pixels' shapes."""
        rows = self._run.fetch(f"SELECT idf, nexus_structure FROM {self._run.rows_of('run_starts')}")
        idf, structure = rows[0] if rows else (None, None)
        notes = {"instrument_xml": (idf, "text/xml"), "nexus_structure": (structure, "application/json")}
        for name, (text, media_type) in notes.items():
            if text:
                note = hdf.group(self.group, name, "NXnote")
                hdf.field(note, "data", text)
                hdf.field(note, "type", media_type)
        if self._has_spectra and (idf or not self._is_placed()):
            self._write_spectrum_map()

    def _is_placed(self) -> bool:
        return bool(self._run.fetch(f"SELECT 1 FROM {self._run.rows_of('pixels')} WHERE x NOTNULL LIMIT 1"))

    def _write_spectrum_map(self) -> None:
        """The one form in which Mantid takes a map to an IDF's detectors. It insists on the sample's arrays too."""
        pairs: dict[str, NDArray[Any]] = self._run.connection.sql(
            'SELECT spectrum::INTEGER AS "SPEC", pixel_id::INTEGER AS "UDET" '
            f"FROM {self._run.rows_of('pixels')} WHERE spectrum NOTNULL ORDER BY ALL"
        ).fetchnumpy()
        block = hdf.group(self._entry, "isis_vms_compat", "IXvms")
        for name, values in (
            pairs | {"SPB": np.zeros(64, np.int32), "RSPB": np.zeros(64, np.float32)}
        ).items():
            hdf.field(block, name, values)


def _position(x: float | None, y: float | None, z: float | None) -> tuple[float, float, float] | None:
    return None if x is None or y is None or z is None else (x, y, z)
