"""How a source describes its SQL tables to the catalog."""

import glob
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from buslake.lake.integrity import Fault, damage_error
from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.checked_files import DAMAGED
from buslake.storage.base import Store

PATH = "__buslake_path"
"""The column that holds each row's file, in a scan that asks for it."""

_BETWEEN_PATHS = "|//|"

Columns = Mapping[str, str]
"""Column names with their DuckDB types."""


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def no_rows(columns: Columns) -> str:
    return f"SELECT {', '.join(f'NULL::{t} AS {identifier(n)}' for n, t in columns.items())} WHERE false"


@dataclass(frozen=True)
class Scanner:
    """Writes SQL that reads exactly the files of one snapshot."""

    store: Store
    snapshot: Snapshot
    staged: Mapping[str, str]
    """Where committed files still lie that this reader could not move into place."""
    faults: Mapping[str, Fault]

    def scan(self, *tables: str, empty: Columns | None = None, with_path: bool = False) -> str:
        """A SELECT over the tables stored in these folders; `empty` gives its columns if there is no file."""
        files = {key: file for table in tables for key, file in self.snapshot.items(files_of(table)).items()}
        if not files and empty is not None:
            return no_rows({**empty, PATH: "VARCHAR"} if with_path else empty)
        return self.scan_files(files, with_path=with_path)

    def scan_files(self, files: Mapping[str, DataFile], with_path: bool = False) -> str:
        """A SELECT over some files. Columns are matched by name, and are NULL where a file lacks them."""
        groups: defaultdict[str, list[str]] = defaultdict(list)
        selects = []
        damaged = sorted(files.keys() & self.faults.keys())
        for key in sorted(files.keys() - damaged):
            if key in self.staged:
                path = f", {literal(self.store.url(key))} AS {PATH}" if with_path else ""
                selects.append(f"SELECT *{path} FROM {self._read([self.staged[key]], False)}")
            else:
                groups[files[key].schema].append(key)
        stand_ins: defaultdict[str, list[str]] = defaultdict(list)
        for key in damaged:
            # It must be read with sound files that have its columns, or all the view's. In any other
            # part of the union a filter could rule it out unseen, on a column that is NULL there.
            schema = next(iter(groups)) if len(groups) == 1 and not selects else files[key].schema
            if not with_path or schema not in groups:  # no filter can spare a query this file
                raise damage_error(self.store, key, self.faults[key])
            stand_ins[schema].append(f"{DAMAGED}/{self.faults[key]}/{key}")
        for schema, last in stand_ins.items():  # last, because DuckDB takes the columns from the first file
            paths = [literal(glob.escape(path)) for path in [*map(self.store.url, groups.pop(schema)), *last]]
            selects.append(f"SELECT * FROM {_read_paths('[' + ', '.join(paths) + ']', with_path)}")
        # One read per schema spares DuckDB from opening every file to unite their columns.
        selects += [f"SELECT * FROM {self._read(keys, with_path)}" for keys in groups.values()]
        return " UNION ALL BY NAME ".join(selects)

    def _read(self, keys: list[str], with_path: bool) -> str:
        # The keys are sorted. DuckDB parses and stores one long string far quicker than a list of paths.
        folder = posixpath.commonpath([key.rpartition("/")[0] for key in (keys[0], keys[-1])])
        start = glob.escape(self.store.url(f"{folder}/" if folder else ""))
        names = glob.escape("|".join(key.removeprefix(f"{folder}/") for key in keys))
        joined = f"{literal(start)} || replace({literal(names)}, '|', {literal(_BETWEEN_PATHS + start)})"
        paths = (
            literal(start + names) if len(keys) == 1 else f"string_split({joined}, {literal(_BETWEEN_PATHS)})"
        )
        return _read_paths(paths, with_path)


def _read_paths(paths: str, with_path: bool) -> str:
    path = f", filename={literal(PATH)}" if with_path else ""
    return f"read_parquet({paths}, hive_partitioning=false{path})"


@dataclass(frozen=True)
class Listing:
    """Rows that come from the lake's records and not from files."""

    columns: Columns
    rows: Iterable[Mapping[str, object]]

    def as_json(self) -> bytes:
        return msgspec.json.Encoder().encode_lines(self.rows)


@dataclass(frozen=True)
class Relation:
    """A view or a table in SQL. `build` runs only when it is needed, so describing one must be cheap."""

    schema: str
    name: str
    build: Callable[[Scanner], str | Listing]
    """Gives the view's SELECT, or the table's rows."""
    sections: Sequence[str] = ()
    """The names of all sections that `build` reads. It is built again when one of them changes."""
    needs: Sequence[str] = ()
    """Relations that its SQL names, as `schema.name`. They must be described before it."""
    reads_files: bool = True
    """False if it only counts the files of its sections."""

    @property
    def folders(self) -> list[str]:
        """The stored tables that it reads."""
        return [name.removeprefix(FILES) for name in self.sections if name.startswith(FILES)]

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"
