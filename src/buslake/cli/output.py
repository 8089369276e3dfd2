"""Where a command's result goes: a file, or standard output."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from buslake.errors import SettingsError
from buslake.scratch import scratch_folder


@contextmanager
def whole_or_nothing(output: str | None) -> Iterator[Path]:
    """Give a path to write the result at. It is emitted only if the block ends well, so a failure keeps an old file."""
    target = Path(output or "result").expanduser()
    # Beside a regular file the result can be renamed into place. A pipe or a device gets a copy.
    is_regular = bool(output) and (target.is_file() or not target.exists())
    if is_regular and not (target := target.resolve()).parent.is_dir():
        raise SettingsError(f"{target.parent}: no such folder")
    beside = target.parent if is_regular else scratch_folder()
    with tempfile.TemporaryDirectory(prefix=".buslake-", dir=beside) as folder:
        draft = Path(folder, f"draft{target.suffix}")
        yield draft
        if is_regular:
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        elif output:
            with draft.open("rb") as result, target.open("wb") as sink:
                shutil.copyfileobj(result, sink)
        else:
            sys.stdout.flush()
            with draft.open("rb") as result:
                shutil.copyfileobj(result, sys.stdout.buffer)
            sys.stdout.flush()
