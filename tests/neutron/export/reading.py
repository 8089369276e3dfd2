"""Exporting a run in this process, and reading the file with scippnexus."""

import contextlib
import io

import numpy as np
import scipp as sc
import scippnexus as snx
from scippneutron.conversion import graph

from buslake.cli import main


def export(lake, run, path, status=0):
    """Returns what the command said."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert main(["export", str(lake), "--run", run, "-o", str(path)]) == status, said.getvalue()
    return said.getvalue()


def load(path):
    """The whole entry. scippnexus only warns of a group that it cannot assemble, so the tests refuse warnings."""
    with snx.File(path) as file:
        return snx.compute_positions(file["entry"][()])


def detectors(entry):
    return {
        name: group["events"]
        for name, group in entry["instrument"].items()
        if isinstance(group, sc.DataGroup) and "events" in group and "detector_id" not in group
    }


def events_in(binned):
    """Sorted rows of pulse time, time of flight and id, from a detector or a monitor."""
    names = [name for name in ("detector_number", "event_time_zero") if name in binned.coords]
    spread = binned.bins.assign_coords({name: sc.bins_like(binned, binned.coords[name]) for name in names})
    columns = spread.bins.concat().value.coords
    ids = columns["detector_number" if "detector_number" in columns else "event_id"]
    rows = (columns["event_time_zero"].values, columns["event_time_offset"].values, ids.values)
    assert columns["event_time_offset"].unit == "ns"
    return sorted(zip(*(column.astype(np.int64).tolist() for column in rows), strict=True))


def all_events(entry):
    return sorted(row for binned in detectors(entry).values() for row in events_in(binned))


def in_q(entry, binned):
    """A detector's events with the Q that scippneutron gives them."""
    placed = binned.assign_coords(
        source_position=entry["instrument"]["source"]["position"], sample_position=entry["sample"]["position"]
    )
    timed = placed.bins.assign_coords(tof=binned.bins.coords["event_time_offset"].astype(float))
    return timed.transform_coords("Q", graph=graph.beamline.beamline(scatter=True) | graph.tof.elastic("tof"))


def positions_in(binned):
    return dict(
        zip(
            binned.coords["detector_number"].values.tolist(),
            binned.coords["position"].values.tolist(),
            strict=True,
        )
    )


def series(log):
    """A log's times in nanoseconds, with its values."""
    return list(
        zip(log.coords["time"].values.astype(np.int64).tolist(), np.array(log.values).tolist(), strict=True)
    )
