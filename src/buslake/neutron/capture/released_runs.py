"""Giving the runs of a format 1 lake what their records lack, from their stored starts."""

from msgspec.structs import replace

from buslake.lake.lake import Lake
from buslake.neutron.capture.stored_messages import stored_rows
from buslake.neutron.records import LAYOUTS, starts_of, stops_of
from buslake.neutron.rows import encoding_of, file_name, run_rows
from buslake.neutron.runs import stored_runs
from buslake.neutron.schemas.run_control import MAX_NAME_BYTES
from buslake.neutron.structure import layout_in
from buslake.neutron.tables import RUN_STARTS, RUNS

_COLUMNS = {"run_id", "instrument_name", "nexus_structure"}


def complete_records(lake: Lake, instrument: str) -> None:
    """A run keeps its title, so its file name is left out."""
    with lake.transaction("capture") as transaction:
        snapshot = transaction.snapshot
        transaction.depend_on(stops_of(instrument))
        runs = {
            run.run_id: run._replace(start=replace(run.start, layout_id=""))
            for run in stored_runs(snapshot, instrument)
            if run.start.layout_id is None and not run.start.is_forgotten
        }
        if not runs:
            return
        for rows in stored_rows(lake, snapshot, RUN_STARTS.folder, instrument, _COLUMNS):
            for index in range(rows.num_rows):  # one structure at a time
                (row,) = rows.slice(index, 1).to_pylist()
                if run := runs.get(row["run_id"]):
                    layout = layout_in(row["nexus_structure"])
                    transaction.declare(LAYOUTS, layout.id, layout)
                    start = replace(
                        run.start,
                        instrument_name=row["instrument_name"][:MAX_NAME_BYTES],
                        layout_id=layout.id,
                        finished={name: was and bool(run.end_ns) for name, was in run.start.finished.items()},
                    )
                    runs[run.run_id] = run._replace(start=start)
        for run in runs.values():
            transaction.put(starts_of(instrument), run.run_id, run.start)
        rows, owners = run_rows(instrument, list(runs.values()))
        transaction.drop([owner for owner, _ in owners], [RUNS.folder])
        transaction.write(RUNS.folder, file_name(), rows, owners, encoding_of(RUNS))
        transaction.commit()
