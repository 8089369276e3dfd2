"""The `mqtt` tables in SQL."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Listing, Relation, Scanner, identifier, literal
from buslake.mqtt.columns import (
    EXTRA,
    KINDS,
    MAX_KEY_COLUMNS,
    MESSAGE_COLUMNS,
    SHARED_COLUMNS,
    TRIAL_COLUMNS,
    column_names,
    common_type,
)
from buslake.mqtt.records import (
    MESSAGES,
    TOPIC_FOLDERS,
    TOPICS,
    TRIALS,
    TYPED_COLUMNS,
    TypedColumns,
    table_stem,
)

SOURCE_COLUMNS = {"messages": "BIGINT", "rejected_lines": "BIGINT", "copy_of": "VARCHAR"}

_TOPIC_COLUMNS = {"topic": "VARCHAR", "table_name": "VARCHAR", "messages": "BIGINT"}


def relations(snapshot: Snapshot) -> Iterator[Relation]:
    for name, folder, columns in (
        ("messages", MESSAGES, MESSAGE_COLUMNS),
        ("trials", TRIALS, TRIAL_COLUMNS),
    ):
        yield Relation("mqtt", name, partial(_select_stored, folder, columns), [FILES + folder])
    tables = _typed_tables(snapshot)
    for name, folder in tables.items():
        yield Relation("mqtt", name, partial(_select_typed, folder), [FILES + folder])
    # Typed rows change only with messages, whose files are not this listing's own.
    sections = [TOPICS.name, FILES + MESSAGES]
    yield Relation(
        "mqtt", "topics", partial(_list_topics, tables), sections, needs=["mqtt.messages"], reads_files=False
    )


def _select_stored(folder: str, columns: dict[str, str], scanner: Scanner) -> str:
    return scanner.scan(folder, empty=columns)


def _typed_tables(snapshot: Snapshot) -> dict[str, str]:
    """Return the folder of each typed table, by table name.

    When several topics give the same name, the oldest keeps it, so a name never moves to another topic.
    """
    stored = {TOPIC_FOLDERS + name for name in snapshot.names(FILES + TOPIC_FOLDERS)}
    tables = dict.fromkeys(("messages", "trials", "topics"), "")
    clashes: Counter[str] = Counter()
    for folder, topic in snapshot.items(TOPICS).items():
        name = stem = table_stem(topic)
        while name in tables:
            clashes[stem] += 1
            name = f"{stem}_{clashes[stem] + 1}"
        tables[name] = folder
    return {name: folder for name, folder in tables.items() if folder in stored}


def _list_topics(tables: dict[str, str], scanner: Scanner) -> Listing:
    topics = scanner.snapshot.items(TOPICS)
    rows = [
        {
            "topic": topics[folder],
            "table_name": name,
            "messages": sum(file.rows for file in scanner.snapshot.items(files_of(folder)).values()),
        }
        for name, folder in tables.items()
    ]
    return Listing(_TOPIC_COLUMNS, rows)


def _select_typed(folder: str, scanner: Scanner) -> str:
    """Return the query of a typed table.

    Its files may differ in their columns, so there is one SELECT for each schema, cast to common types.
    """
    groups: defaultdict[str, dict[str, DataFile]] = defaultdict(dict)
    for key, file in scanner.snapshot.items(files_of(folder)).items():
        groups[file.schema][key] = file
    stored_columns = {
        digest: scanner.snapshot.get(TYPED_COLUMNS, digest) or TypedColumns() for digest in groups
    }
    kinds: defaultdict[str, int] = defaultdict(int)
    rows: Counter[str] = Counter()
    for digest, stored in stored_columns.items():
        count = sum(file.rows for file in groups[digest].values())
        for key, kind in stored.types.items():
            kinds[key] |= KINDS[kind]
            rows[key] += count
    chosen = sorted(rows, key=lambda key: (-rows[key], key))[:MAX_KEY_COLUMNS]
    types = {key: common_type(kinds[key]) for key in sorted(chosen)}
    return " UNION ALL ".join(
        f"SELECT {_select_list(stored_columns[digest], types)} FROM ({scanner.scan_files(files)})"
        for digest, files in groups.items()
    )


def _select_list(stored: TypedColumns, types: dict[str, str]) -> str:
    """Return the select list that turns a file's columns into the table's."""
    in_file = {key: identifier(name) for key, name in column_names(stored.types).items()}
    names = column_names(types)
    columns = list(SHARED_COLUMNS)
    for key, kind in types.items():
        if key in in_file and stored.types[key] != "NULL":
            value = f"to_json({in_file[key]})" if kind == "JSON" else f"{in_file[key]}::{kind}"
        elif stored.has_extra:
            value = _from_extra(key, kind)
        else:
            value = f"NULL::{kind}"
        columns.append(f"{value} AS {identifier(names[key])}")
    extra = EXTRA if stored.has_extra else "NULL::JSON"
    # Keys that have a column in this file but not in the table are added to the object in `extra`.
    if surplus := sorted(key for key in in_file.keys() - types.keys() if stored.types[key] != "NULL"):
        members = [f"""{literal(f'"{key}":')} || to_json({in_file[key]})::VARCHAR""" for key in surplus]
        joined = f"concat_ws(',', nullif(CAST({extra} AS VARCHAR)[2:-2], ''), {', '.join(members)})"
        extra = f"('{{' || nullif({joined}, '') || '}}')::JSON"
    return ", ".join([*columns, f"{extra} AS {EXTRA}"])


def _from_extra(key: str, kind: str) -> str:
    """Return SQL that reads a key from `extra`, for a file in which it was too rare to get a column.

    A value that does not fit the column's type gives NULL, and can still be read in `extra`.
    """
    path = literal(f"/{key}")
    if kind == "JSON":
        return f"json_extract({EXTRA}, {path})"
    text = f"json_extract_string({EXTRA}, {path})"
    value = f"TRY_CAST({text} AS {kind})"
    return value if kind == "DOUBLE" else f"CASE WHEN {value}::VARCHAR = {text} THEN {value} END"
