"""`with_log('<table>')` in SQL: a table of signals, with the log that each row came from."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from buslake.can import views
from buslake.can.records import all_logs, device_tables, is_adopted, split_share, vendor_file_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Relation, Scanner, literal
from buslake.lake.sql.scanner import FILE, ROW
from buslake.lake.sql.text import failing

_RUN = {"file": "VARCHAR", "start": "BIGINT", "log_path": "VARCHAR", "vendor_file": "VARCHAR"}


def with_log(snapshot: Snapshot, name: str) -> Relation:
    """The relation for a name such as `can.can1_speed`, `can1_speed` or `tbl_aabbccdd_can1_speed`."""
    wanted = {name.lower(), f"main.{name.lower()}", f"can.{name.lower()}"}
    signals = {f"{device}/{message}" for device, message in device_tables(snapshot)}
    for view in views.relations(snapshot):
        if view.full_name in wanted and view.added_columns and signals.issuperset(view.folders):
            return replace(view, schema="with_log", name=view.full_name, build=partial(_select, view))
    return Relation("with_log", name, lambda _: failing(f"with_log: {name} is not a table of CAN signals"))


def _select(view: Relation, scanner: Scanner) -> str:
    rows = view.build(replace(scanner, columns_of=None, numbers_rows=True))
    listed = literal(json.dumps(list(_runs(view, scanner))))
    runs = f"SELECT unnest(from_json({listed}, {literal(json.dumps([_RUN]))}), recursive := true)"
    return (
        f"SELECT r.* EXCLUDE ({FILE}, {ROW}), o.log_path, o.vendor_file FROM ({rows}) r "
        f"ASOF LEFT JOIN ({runs}) o ON r.{FILE} = o.file AND r.{ROW} >= o.start"
    )


def _runs(view: Relation, scanner: Scanner) -> Iterator[dict[str, object]]:
    """Where each owner's rows begin in each file. A transfer across two logs belongs to the one that it ends in."""
    logs_of = cache(partial(all_logs, scanner.snapshot))
    for key, file in scanner.files(*view.folders).items():
        start, url = 0, scanner.store.url(scanner.staged.get(key, key))
        for owner, rows in file.parts:
            run: dict[str, object] = {"file": url, "start": start}
            if is_adopted(owner):
                is_known = split_share(owner)[1] or not file.digest
                run["vendor_file"] = f"{vendor_file_of(owner, key).stem}.parquet" if is_known else ""
            elif log := logs_of(key.partition("/")[0]).get(split_share(owner)[0].removesuffix("+")):
                run["log_path"] = log.path
            if rows:
                yield run
            start += rows
