"""The `mqtt` tables in SQL."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql.relations import Listing, Relation, Scanner, identifier, literal
from buslake.mqtt import columns as layout
from buslake.mqtt.columns import EXTRA, SHARED_COLUMNS
from buslake.mqtt.records import LAYOUTS, MESSAGES, TOPIC_FOLDERS, TOPICS, TRIALS, Layout, table_stem

SOURCE_COLUMNS = {"messages": "BIGINT", "rejected_lines": "BIGINT", "copy_of": "VARCHAR"}

_TOPICS = {"topic": "VARCHAR", "table_name": "VARCHAR", "messages": "BIGINT"}


def relations(snapshot: Snapshot) -> Iterator[Relation]:
    for name, folder, columns in (
        ("messages", MESSAGES, layout.MESSAGE_COLUMNS),
        ("trials", TRIALS, layout.TRIAL_COLUMNS),
    ):
        yield Relation("mqtt", name, partial(_stored, folder, columns), [FILES + folder])
    tables = _typed_tables(snapshot)
    for name, folder in tables.items():
        yield Relation("mqtt", name, partial(_typed, folder), [FILES + folder])
    # Typed rows change only with messages, whose files are not this listing's own.
    sections = [TOPICS.name, FILES + MESSAGES]
    yield Relation("mqtt", "topics", partial(_topics, tables), sections, needs=["mqtt.messages"])


def _stored(folder: str, columns: dict[str, str], scanner: Scanner) -> str:
    return scanner.scan(folder, empty=columns)


def _typed_tables(snapshot: Snapshot) -> dict[str, str]:
    """Folders by table name. Of topics that come to one name the oldest keeps it, so names never move."""
    stored = {TOPIC_FOLDERS + name for name in snapshot.names(FILES + TOPIC_FOLDERS)}
    tables = dict.fromkeys(("messages", "trials", "topics"), "")
    uses: Counter[str] = Counter()
    for folder, topic in snapshot.items(TOPICS).items():
        name = stem = table_stem(topic)
        while name in tables:
            uses[stem] += 1
            name = f"{stem}_{uses[stem] + 1}"
        tables[name] = folder
    return {name: folder for name, folder in tables.items() if folder in stored}


def _topics(tables: dict[str, str], scanner: Scanner) -> Listing:
    topics = scanner.snapshot.items(TOPICS)
    rows = [
        {
            "topic": topics[folder],
            "table_name": name,
            "messages": sum(file.rows for file in scanner.snapshot.items(files_of(folder)).values()),
        }
        for name, folder in tables.items()
    ]
    return Listing(_TOPICS, rows)


def _typed(folder: str, scanner: Scanner) -> str:
    """One SELECT for each layout that the topic's files have, all cast to types that hold them all."""
    groups: defaultdict[str, dict[str, DataFile]] = defaultdict(dict)
    for key, file in scanner.snapshot.items(files_of(folder)).items():
        groups[file.schema][key] = file
    layouts = {digest: scanner.snapshot.get(LAYOUTS, digest) or Layout() for digest in groups}
    kinds: defaultdict[str, int] = defaultdict(int)
    rows: Counter[str] = Counter()
    for digest, stored in layouts.items():
        count = sum(file.rows for file in groups[digest].values())
        for key, kind in stored.types.items():
            kinds[key] |= layout.KINDS[kind]
            rows[key] += count
    chosen = sorted(rows, key=lambda key: (-rows[key], key))[: layout.MAX_KEY_COLUMNS]
    types = {key: layout.widest(kinds[key]) for key in sorted(chosen)}
    return " UNION ALL ".join(
        f"SELECT {_columns(layouts[digest], types)} FROM ({scanner.scan_files(files)})"
        for digest, files in groups.items()
    )


def _columns(stored: Layout, types: dict[str, str]) -> str:
    """A select list that turns a file's columns into the table's."""
    held = {key: identifier(name) for key, name in layout.column_names(stored.types).items()}
    names = layout.column_names(types)
    columns = list(SHARED_COLUMNS)
    for key, kind in types.items():
        if key in held and stored.types[key] != "NULL":
            value = f"to_json({held[key]})" if kind == "JSON" else f"{held[key]}::{kind}"
        else:
            value = _from_extra(key, kind) if stored.has_extra else f"NULL::{kind}"
        columns.append(f"{value} AS {identifier(names[key])}")
    extra = EXTRA if stored.has_extra else "NULL::JSON"
    if surplus := sorted(key for key in held.keys() - types.keys() if stored.types[key] != "NULL"):
        members = [f"""{literal(f'"{key}":')} || to_json({held[key]})::VARCHAR""" for key in surplus]
        joined = f"concat_ws(',', nullif(CAST({extra} AS VARCHAR)[2:-2], ''), {', '.join(members)})"
        extra = f"('{{' || nullif({joined}, '') || '}}')::JSON"
    return ", ".join([*columns, f"{extra} AS {EXTRA}"])


def _from_extra(key: str, kind: str) -> str:
    """A key that was too rare for a column in this file. A value that does not fit stays only in `extra`."""
    path = literal(f"/{key}")
    if kind == "JSON":
        return f"json_extract({EXTRA}, {path})"
    text = f"json_extract_string({EXTRA}, {path})"
    value = f"TRY_CAST({text} AS {kind})"
    return value if kind == "DOUBLE" else f"CASE WHEN {value}::VARCHAR = {text} THEN {value} END"
