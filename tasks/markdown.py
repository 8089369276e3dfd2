"""Plain text as Markdown that wraps, and in which no name from a user or a file is markup."""

import re
from collections.abc import Iterable

from buslake.jobs.summaries.base import printable

_MARKUP = re.compile(r"[\\`*_\[\]<>&~|#$]|^\s*[-+=]|(?<=\d)[.)](?= |$)")
_BEFORE_LINK = re.compile(r"(?i)(?=://|@)|(?<=www)(?=\.)")
_TOO_WIDE = re.compile(r"\S{50,}")
_BREAK = re.compile(r"[^/]{30}(?=[^/])|[^/]*/")


def escape(text: str) -> str:
    # A browser breaks no path or digest by itself. A zero-width space lets it.
    text = _TOO_WIDE.sub(lambda word: _BREAK.sub("\\g<0>\u200b", word[0]), printable(text))
    text = _MARKUP.sub(lambda mark: f"{mark[0][:-1]}\\{mark[0][-1]}", text.replace("\n", r"\n").strip())
    # An address becomes a link even if it is escaped, but not if a comment divides it.
    return _BEFORE_LINK.sub(lambda place: "<!-- -->" if place.start() else "", text)


def from_lines(lines: Iterable[str]) -> str:
    """A summary's lines: paragraphs, items indented by two spaces, and commands indented by four."""
    blocks = []
    for line in lines:
        if line.startswith("    "):
            blocks.append("\n    " + printable(line.strip()).replace("\n", r"\n"))
        elif line.startswith("  "):
            blocks.append(f"- {escape(line)}")
        else:
            blocks.append(f"\n{escape(line)}")
    return "\n".join(blocks).strip()
