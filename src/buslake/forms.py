"""Messages about settings, in the words of the run form."""

import re
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

_WORD = r"[a-z]+"
_MENTION = re.compile(
    rf"^(?P<subject>\w+)(?=: )|(?<![^ (])(?P<name>--{_WORD}(?:-{_WORD})*|{_WORD}(?:_{_WORD})+)(?![^ ,;:).]|\.\S)"
    rf"|`(?P<quoted>\w+)`"
    r"""|(?<![^ (])(?:'[^']*'|"[^"]*")"""  # a user's text, which is passed over
)


def in_form_words(text: str, model: type[BaseModel]) -> str:
    """Give the settings that a message mentions their titles in the form.

    A message mentions one as `name: ` at its start, as a flag, in backquotes, or by a name with an underscore.
    """

    def title(mention: re.Match[str]) -> str:
        name = mention[mention.lastgroup or 0].removeprefix("--").replace("-", "_")
        if not (field := model.model_fields.get(name)):
            return mention[0]
        return str(field.title) if mention["subject"] else f"“{field.title}”"

    return _MENTION.sub(title, text)


def blame(message: str, settings: BaseModel) -> str:
    """Put a setting's name before a message that starts with its value, as those of a store do."""
    for name, value in settings:
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and "/" in text and message.startswith((text, repr(text))):
                return f"{name}: {message}"
    return message


def problems(error: ValidationError, model: type[BaseModel]) -> Iterator[str]:
    """What is wrong with each field. Its help is the remedy where the check gave none."""
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        name = str(problem["loc"][0]) if problem["loc"] else ""
        field = model.model_fields.get(name)
        if field and problem["type"] != "value_error":
            if problem["type"] in ("missing", "string_too_short", "too_short"):
                message = "it is empty"
            elif problem["type"] == "string_pattern_mismatch":
                message = "it is not written as expected"
            message = f"{message}. {field.description}"
        elif problem["type"] == "extra_forbidden":
            message = "this flow has no such setting"
        yield f"{name}: {message}" if name else message
