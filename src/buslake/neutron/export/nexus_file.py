"""Writes one run as a NeXus file."""

from dataclasses import dataclass
from pathlib import Path

import h5py

from buslake.lake.lake import Lake
from buslake.neutron.export import hdf, logs
from buslake.neutron.export.events import EventCounts, EventWriter
from buslake.neutron.export.histograms import Sender, hold_histograms, write_histograms
from buslake.neutron.export.instrument import write_instrument
from buslake.neutron.export.monitors import Monitors
from buslake.neutron.export.run import ExportedRun, Frames, frames_of
from buslake.version import VERSION

_LAST_FIELDS = ("total_counts", "complete", "notes")


@dataclass(frozen=True)
class WrittenRun:
    name: str
    counts: EventCounts
    frames: int
    logs: int
    histograms: int
    notices: list[str]
    """They are in the file too, as its `notes`."""
    lacks_data: bool
    """Whether the run is over and yet not whole."""


def write_run(lake: Lake, run: ExportedRun, path: Path) -> WrittenRun:
    frames = frames_of(run)
    with hdf.new_file(path) as file:
        entry = hdf.group(file, "entry", "NXentry")
        _describe(run, entry)
        logs.write_frame_logs(run, frames, entry)
        log_count = logs.write_sample_logs(run, entry)
        instrument = write_instrument(run, entry)
        monitors = Monitors(run, entry)
        events = EventWriter(run, frames, entry, monitors)
        logs.write_choppers(run, instrument)
        histograms = hold_histograms(run)  # a capture may merge the small files while the events are written
        counts = events.write(lake, path)
        write_histograms(run, histograms, entry, monitors)
        monitors.finish()
        missing = int(frames.events.sum()) - counts.events - counts.monitor_events
        notices = _notices(run, frames, counts, missing, histograms)
        for name in _LAST_FIELDS:
            del entry[name]
        hdf.field(entry, "total_counts", counts.events)
        hdf.field(entry, "complete", int(run.is_complete and not missing))
        hdf.field(entry, "notes", "\n".join(notices))
    lacks_data = bool(missing) or (run.is_finished and not run.is_complete)
    return WrittenRun(run.name, counts, len(frames.times_ns), log_count, len(histograms), notices, lacks_data)


def _describe(run: ExportedRun, entry: h5py.Group) -> None:
    for name in _LAST_FIELDS:  # so that no monitor takes these names
        entry.create_group(name)
    hdf.field(entry, "title", run.name)
    hdf.field(entry, "entry_identifier", run.name)
    if run.name.isascii() and run.name.isdigit():
        hdf.field(entry, "run_number", run.name)
    if run.job_id:
        hdf.field(entry, "entry_identifier_uuid", run.job_id)
    hdf.field(entry, "program_name", "buslake", version=VERSION)
    hdf.field(entry, "start_time", hdf.iso_time(run.start_ns))
    if run.is_finished and run.end_ns is not None:
        hdf.field(entry, "end_time", hdf.iso_time(run.end_ns))
        hdf.field(entry, "duration", (run.end_ns - run.start_ns) / 1e9, units="s")


def _notices(
    run: ExportedRun, frames: Frames, counts: EventCounts, missing: int, histograms: list[Sender]
) -> list[str]:
    notices = []
    if not run.is_finished:
        notices.append("The run is still open or being read; the file holds what the lake has so far.")
    elif not run.is_complete:
        notices.append("The run is incomplete: the capture did not read all of it. See neutron.gaps.")
    if missing:
        notices.append(
            f"The run is incomplete: its pulses count {frames.events.sum():,} events, but the lake holds "
            f"{frames.events.sum() - missing:,}. After a repair, a capture restores them."
        )
    if frames.vetoed:
        notices.append(
            f"Vetoed frames, left out with their charge: {frames.vetoed:,} ({frames.vetoed_events:,} events)."
        )
    if counts.unplaced_ids:
        reason = f" The geometry's note: {run.geometry_note}" if run.geometry_note else ""
        notices.append(
            f"Pixels with no position, kept in the detector 'unplaced': {counts.unplaced_ids:,} "
            f"({counts.unplaced_events:,} events).{reason}"
        )
    if repeated := [repr(sender.source) for sender in histograms if sender.da00_messages > 1]:
        notices.append(
            f"Only the newest da00 message is in the file for {', '.join(repeated)}. If those are not running "
            "totals, add them up from neutron.histogram_messages."
        )
    return notices
