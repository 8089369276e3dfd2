"""What a job says when it ends."""

from abc import ABC, abstractmethod
from typing import ClassVar


class Summary(ABC):
    """Subclass it as a dataclass of plain values: `--json` prints its fields."""

    commits_the_rest: ClassVar[bool] = True
    """Whether the work of a run that failed or was stopped stays in the lake."""

    @property
    @abstractmethod
    def failed(self) -> bool:
        """Whether this run set an input aside or left work undone: exit status 1, and a Failed flow run."""

    @abstractmethod
    def lines(self) -> list[str]:
        """Plain text for the terminal and the flow's artifact. The first line must stand alone.

        Indent a detail by two spaces, and a command by four. Name settings by their flags.
        """


def printable(text: str) -> str:
    """Names from input files must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def first_few(lines: list[str], limit: int = 10) -> list[str]:
    """Indent a list of details, and cut a long one short."""
    more = [f"and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return [f"  {line}" for line in lines[:limit] + more]


def titled(title: str, details: list[str]) -> list[str]:
    """A title with the first few details below it, or nothing if there are none."""
    return [title, *first_few(details)] if details else []


def failure_lines(failures: list[str]) -> list[str]:
    """The units of work that failed, in the words that every job uses."""
    return titled("Failed, to be tried again by the next run:", failures)


def stale_lines(count: int) -> list[str]:
    advice = (
        "their rows come from an older DBC or decoder, and could not be made again (see meta.sources.stale)"
    )
    return [f"Stale logs: {count:,}; {advice}."] if count else []
