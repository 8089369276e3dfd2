"""Splitting DBC text into statements, however loosely it was written."""

import re
from collections.abc import Iterator
from typing import NamedTuple

STRING = r'"(?:[^"\\]++|\\.)*+"'
_ONE_LINE = "VERSION NS_ BS_ BU_ BO_ SG_"
_TO_SEMICOLON = """
    BA_ BA_DEF_ BA_DEF_DEF_ BA_DEF_DEF_REL_ BA_DEF_REL_ BA_DEF_SGTYPE_ BA_REL_ BA_SGTYPE_ BO_TX_BU_
    BU_BO_REL_ BU_EV_REL_ BU_SG_REL_ CAT_ CAT_DEF_ CM_ ENVVAR_DATA_ EV_ EV_DATA_ FILTER NS_DESC_
    SGTYPE_ SGTYPE_VAL_ SG_MUL_VAL_ SIGTYPE_VALTYPE_ SIG_GROUP_ SIG_TYPE_REF_ SIG_VALTYPE_ VAL_ VAL_TABLE_
"""
_LINE_KEYWORDS = frozenset(_ONE_LINE.split())
_SEMICOLON_KEYWORDS = frozenset(_TO_SEMICOLON.split())
_KEYWORD_LINE = rf"\n[ \t]*+(?:{'|'.join(sorted(_LINE_KEYWORDS | _SEMICOLON_KEYWORDS))})\b"

_START = re.compile(r"(?:[\s;\x00\x1a]++|//[^\n]*+)*+(\w*)([^\n]*)")
_WELL_FORMED = re.compile(rf'(?:[^";\n]++|{STRING}(?![^\s,;\d-])|(?!{_KEYWORD_LINE})\n)*+;', re.DOTALL)
_NEXT_STATEMENT = re.compile(rf"{_KEYWORD_LINE}|\Z")
_SWALLOWED_SIGNAL = re.compile(r'\n[ \t]*SG_ [^\n"]*\]\s*"')
_REST_OF_UNIT = re.compile(rf'(?:(?!{_KEYWORD_LINE})[^"]){{1,200}}+"[^"\n]*+')
_NAMES = re.compile(r"[\w \t]*")


class Statement(NamedTuple):
    line: int
    keyword: str
    """Nothing, if the line starts with no keyword; `text` is then the whole line."""
    text: str


def statements(text: str) -> Iterator[Statement]:
    """Split a text into statements.

    One that lacks its semicolon or a closing quote ends where the next one starts.
    """
    at = counted = 0
    line = 1
    previous = ""
    while (found := _START.match(text, at)) and (found[1] or found[2]):
        keyword, rest = found.groups()
        at = found.end()
        line += text.count("\n", counted, found.start(1))
        counted = found.start(1)
        if keyword in _LINE_KEYWORDS:
            previous = keyword
            if keyword == "SG_" and rest.count('"') == 1 and (unit := _REST_OF_UNIT.match(text, at)):
                rest, at = rest + unit[0], unit.end()
        elif (
            previous in ("NS_", "BU_")
            and _NAMES.fullmatch(rest)
            and not (rest.strip() and keyword in _SEMICOLON_KEYWORDS)
        ):
            continue  # these two list names on the lines that follow them
        elif keyword in _SEMICOLON_KEYWORDS:
            ending = _WELL_FORMED.match(text, found.start(2))
            if ending and not _SWALLOWED_SIGNAL.search(ending[0]):
                at = ending.end()
            elif following := _NEXT_STATEMENT.search(text, at):
                at = following.start()
            previous = keyword
            rest = text[found.start(2) : at].rstrip().removesuffix(";")
        else:
            keyword, rest = "", keyword + rest
        yield Statement(line, keyword, rest.strip())


def unquote(text: str) -> str:
    return text.strip().removeprefix('"').removesuffix('"').replace('\\"', '"')
