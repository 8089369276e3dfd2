"""A run's source and sample, and the texts that describe its instrument."""

import h5py
import numpy as np

from buslake.neutron.export import hdf
from buslake.neutron.export.run import ExportedRun


def write_instrument(run: ExportedRun, entry: h5py.Group) -> h5py.Group:
    instrument = hdf.group(entry, "instrument", "NXinstrument")
    hdf.field(instrument, "name", run.instrument)
    parts = {
        "source": hdf.group(instrument, "source", "NXsource"),
        "sample": hdf.group(entry, "sample", "NXsample"),
    }
    for kind, name, *position in run.fetch(f"SELECT kind, name, x, y, z FROM {run.rows_of('components')}"):
        if (part := parts.pop(kind, None)) is not None:
            hdf.field(part, "name", name or kind)
            hdf.place(part, position)
    ((idf, structure),) = run.fetch(
        f"SELECT any_value(idf), any_value(nexus_structure) FROM {run.rows_of('run_starts')}"
    )
    _write_note(instrument, "instrument_xml", idf, "text/xml")
    _write_note(instrument, "nexus_structure", structure, "application/json")
    # Without an IDF, Mantid takes our detectors if any is placed, and their ids are the spectra already.
    if run.has_spectra and (idf or not run.fetch(f"FROM {run.rows_of('pixels')} WHERE x NOTNULL LIMIT 1")):
        _write_spectrum_map(run, entry)
    return instrument


def _write_note(instrument: h5py.Group, name: str, text: str | None, media_type: str) -> None:
    if text:
        note = hdf.group(instrument, name, "NXnote")
        hdf.field(note, "data", text)
        hdf.field(note, "type", media_type)


def _write_spectrum_map(run: ExportedRun, entry: h5py.Group) -> None:
    """The one form in which Mantid takes a map to an IDF's detectors. It insists on the sample's arrays too."""
    block = hdf.group(entry, "isis_vms_compat", "IXvms")
    pairs = run.columns(
        f"SELECT spectrum, pixel_id FROM {run.rows_of('pixels')} WHERE spectrum NOTNULL ORDER BY ALL"
    )
    for name, values in zip(("SPEC", "UDET"), pairs, strict=True):
        hdf.field(block, name, values.astype(np.int32))
    hdf.field(block, "SPB", np.zeros(64, np.int32))
    hdf.field(block, "RSPB", np.zeros(64, np.float32))
