"""Turns an object store's errors into ours, by their HTTP status and error code."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from obstore import exceptions

from buslake.errors import SettingsError

Action = Literal["read", "list", "change"]

_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound"}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "PermanentRedirect"}
_WRONG_CREDENTIALS = {
    "AuthenticationFailed",
    "AuthorizationFailure",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
}
_ARCHIVED = {"BlobArchived", "BlobBeingRehydrated", "InvalidObjectState"}


class BeyondEndError(OSError):
    """A range starts at or after the end of its file."""


class OddKeyError(OSError):
    """A listing holds a key that obstore cannot represent."""


def failure(url: str, action: Action, status: int, code: str, detail: str) -> Exception:
    """The error to raise for a server's reply. A fault of one object never blames the settings."""
    if code in _NO_BUCKET or (status == 404 and action == "list"):
        return SettingsError(f"{url}: there is no such bucket or container")
    if code in _WRONG_REGION:
        return SettingsError(f"{url}: the bucket is in another region; set AWS_REGION")
    if code in _ARCHIVED:
        return PermissionError(errno.EACCES, f"the object is archived ({code}); restore it first", url)
    if status == 401 or code in _WRONG_CREDENTIALS or (status == 403 and action != "read"):
        return SettingsError(f"{url}: access was refused ({code or status}); check the credentials")
    if status == 403:
        return PermissionError(errno.EACCES, f"access to this object was denied ({code or status})", url)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if status == 416:
        return BeyondEndError(f"{url}: {detail}")
    return OSError(f"{url}: {detail}")


@contextmanager
def translated(url: str, action: Action) -> Iterator[None]:
    """Raise obstore's errors as `failure` has them. A change that meets a rival raises FileExistsError."""
    try:
        yield
    except (exceptions.BaseError, FileNotFoundError) as error:
        raise _translate(error, url, action) from error


def _translate(error: Exception, url: str, action: Action) -> Exception:
    """obstore gives the reply only in a dump after its message, one field to a line.

    Strings are escaped in that dump, so no key can pose as a field.
    """
    message, _, dump = str(error).rpartition("\n\nDebug source:\n")
    detail = (message or dump).partition("\n")[0]
    status = int(_field(r"status: (\d{3}),$", dump) or 0)
    code = _field(r'body: Some\(\n *".*?<Code>(\w+)</Code>', dump)
    cause = _field(r"source: (InvalidListResponse|StartTooLarge) \{$", dump)
    if action == "list" and (isinstance(error, exceptions.InvalidPathError) or cause):
        return OddKeyError(f"{url}: {detail}")
    if action == "change" and isinstance(error, exceptions.AlreadyExistsError) and code not in _ARCHIVED:
        return FileExistsError(errno.EEXIST, detail, url)
    if cause == "StartTooLarge":
        status = 416
    elif isinstance(error, FileNotFoundError):
        status = 404
    elif not status:
        # Azure deletes in batches, whose parts each have a status.
        status = int(_field(r'code: "(\d{3})",$', dump) or 0)
    return failure(url, action, status, code, detail)


def _field(pattern: str, dump: str) -> str:
    found = re.search(f"^ *{pattern}", dump, re.MULTILINE)
    return found[1] if found else ""
