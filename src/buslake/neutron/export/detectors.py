"""A run's NXdetector groups. Their ids are those in the events, be they detectors or spectra."""

import h5py
import numpy as np

from buslake.neutron.export import hdf
from buslake.neutron.export.run import ExportedRun, as_numpy
from buslake.neutron.export.slabs import Ids
from buslake.neutron.export.sorting import UNPLACED, IdLabels

MAX_BANKS = 64
"""Each bank has an index of every frame, so more components than this are written as one."""
_OFFSETS = {axis: f"{axis}_pixel_offset" for axis in "xyz"}


def write_banks(
    run: ExportedRun, instrument: h5py.Group, labels: IdLabels, first_label: int
) -> tuple[list[h5py.Group], Ids]:
    """Write a detector for each component, and label its ids. Returns them, and the ids that have no position."""
    rows = _spectra(run) if run.has_spectra else f"SELECT pixel_id AS id, * FROM {run.rows_of('pixels')}"
    run.connection.execute(
        "CREATE OR REPLACE TEMP TABLE bank_pixels AS "
        "SELECT id, x, y, z, if(isfinite(x + y + z), coalesce(component, ''), NULL) AS bank "
        f"FROM ({rows}) WHERE NOT is_monitor AND id BETWEEN -(2 ** 31) AND 2 ** 32 - 1"
    )
    placed = "FROM bank_pixels WHERE bank NOTNULL"
    sizes = dict(run.fetch(f"SELECT bank, count(*) {placed} GROUP BY bank ORDER BY bank"))
    number = "dense_rank() OVER (ORDER BY bank) - 1"
    if len(sizes) > MAX_BANKS:
        sizes, number = {"detector": sum(sizes.values())}, "0"
    banks = [new_bank(instrument, name) for name in sizes]
    for bank, size in zip(banks, sizes.values(), strict=True):
        _add_pixels(bank, size)
    for index, part, batch in run.stream(f"SELECT {number} AS number, id, x, y, z {placed} ORDER BY 1, 2"):
        ids = as_numpy(batch["id"]).astype(np.uint32)
        labels.add(ids, first_label + index)
        banks[index]["detector_number"][part] = ids.view(np.int32)
        for axis, name in _OFFSETS.items():
            banks[index][name][part] = as_numpy(batch[axis])
    unplaced = run.columns("SELECT id FROM bank_pixels WHERE bank ISNULL")[0].astype(np.uint32)
    labels.add(unplaced, UNPLACED)
    run.connection.execute("DROP TABLE bank_pixels")
    return banks, unplaced


def new_bank(instrument: h5py.Group, component: str) -> h5py.Group:
    """It has no transformation, so its offsets are positions in the instrument's frame."""
    bank = hdf.group(instrument, hdf.free_name(component, instrument), "NXdetector")
    hdf.field(bank, "local_name", component)
    hdf.field(bank, "depends_on", ".")
    return bank


def list_unplaced(bank: h5py.Group, ids: Ids) -> None:
    """scippnexus drops the events of ids that are not listed, and Mantid needs offsets in every detector."""
    _add_pixels(bank, len(ids))
    bank["detector_number"][:] = np.sort(ids.view(np.int32))


def _add_pixels(bank: h5py.Group, size: int) -> None:
    """The axis is named, since scippnexus cannot guess it where there are as many pixels as frames."""
    bank.attrs["axes"] = ["detector_number"]
    hdf.empty_field(bank, "detector_number", (size,), np.int32)
    for name in _OFFSETS.values():
        hdf.with_attributes(bank.create_dataset(name, (size,), np.float64, fillvalue=np.nan), units="m")
        bank.attrs[f"{name}_indices"] = 0


def _spectra(run: ExportedRun) -> str:
    """Several detectors stand at their mean distance and angles. The mean position of a ring would be in the beam."""
    positions = []
    for axis, following, last in ("xyz", "yzx", "zxy"):
        side = f"(up_{following} * beam_{last} - up_{last} * beam_{following})"
        direction = (
            f"cos(two_theta) * beam_{axis} + sin(two_theta) * (cos(phi) * {side} + sin(phi) * up_{axis})"
        )
        positions.append(
            f"coalesce(if(detectors > 1, sample_{axis} + l2 * ({direction}), NULL), {axis}) AS {axis}"
        )
    return f"""
SELECT spectrum AS id, component, is_monitor, {", ".join(positions)}
FROM {run.rows_of("spectrum_geometry")} LEFT JOIN {run.rows_of("beams")} USING (run_id) JOIN (
    SELECT spectrum, is_monitor, min(component) AS component FROM {run.rows_of("pixels")} GROUP BY ALL
) USING (spectrum, is_monitor)"""
