"""Making a filter such as `t > now() - INTERVAL 1 HOUR` one by which DuckDB skips files.

DuckDB casts `t` to compare it with a zoned time, and does not reason through that cast. In UTC,
casting the other side means the same. DuckDB parses, types and prints the query; we only add the cast.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import duckdb

from buslake.lake.sql.text import literal

Node = dict[str, Any]

_MAY_BE_ZONED = re.compile(r"now|current_|timestamptz|time ?zone|_timestamp|%z", re.IGNORECASE)
_OPERANDS = {"COMPARISON": ("left", "right"), "BETWEEN": ("input", "lower", "upper")}
_LEFT_ALONE = {"select_list", "group_expressions", "having", "qualify", "modifiers"}
"""The text of an expression there names a column of the result, or is matched with one that does."""


def without_zones(sql: str) -> str:
    """A query with the same result in a connection that is in UTC. Only a single SELECT is changed."""
    if not _MAY_BE_ZONED.search(sql):
        return sql
    with (
        duckdb.connect(config={"autoinstall_known_extensions": False}) as duck,
        suppress(duckdb.Error, RecursionError),
    ):
        tree = _parse(duck, sql)
        if len(tree.get("statements", ())) == 1:
            # All bounds or none, since a text beside a zoned time is read with its zone.
            zoned = [
                (node, side)
                for node, sides in _bounds_of_t(tree)
                if all(_is_zoned(duck, node[side]) for side in sides)
                for side in sides
            ]
            for node, side in zoned:
                node[side] = _select_list(_parse(duck, "SELECT 0::TIMESTAMP"))[0] | {"child": node[side]}
            if zoned and _parse(duck, changed := _print(duck, tree)) == tree:
                return changed
    return sql


def _bounds_of_t(tree: Any) -> Iterator[tuple[Node, list[str]]]:
    """Each comparison of a column `t` by order, with its other operands.

    A `t` may be text. That can be equal to a time, but then its zone counts.
    """
    if isinstance(tree, dict):
        sides = _OPERANDS.get(str(tree.get("class")), ())
        bounds = [side for side in sides if tree[side].get("column_names", [""])[-1].lower() != "t"]
        if len(bounds) < len(sides) and re.search("THAN|BETWEEN", tree["type"]):
            yield tree, bounds
        tree = [child for name, child in tree.items() if name not in _LEFT_ALONE]
    if isinstance(tree, list):
        for child in tree:
            yield from _bounds_of_t(child)


def _is_zoned(duck: duckdb.DuckDBPyConnection, expression: Node) -> bool:
    """Whether an expression is a zoned time that depends on no table."""
    probe = _parse(duck, "SELECT 0")
    _select_list(probe)[0] = expression
    try:
        return str(duck.sql(_print(duck, probe)).types[0]) == "TIMESTAMP WITH TIME ZONE"
    except duckdb.Error:
        return False


def _select_list(tree: Node) -> list[Node]:
    expressions: list[Node] = tree["statements"][0]["node"]["select_list"]
    return expressions


def _parse(duck: duckdb.DuckDBPyConnection, sql: str) -> Node:
    ((text,),) = duck.execute(f"SELECT json_serialize_sql({literal(sql)})").fetchall()
    tree: Node = json.loads(
        text, object_hook=lambda node: {k: v for k, v in node.items() if "location" not in k}
    )
    return tree


def _print(duck: duckdb.DuckDBPyConnection, tree: Node) -> str:
    return str(duck.execute(f"SELECT json_deserialize_sql({literal(json.dumps(tree))})").fetchall()[0][0])
