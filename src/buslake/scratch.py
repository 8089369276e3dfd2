"""Where a query keeps its temporary files."""

import shutil
import tempfile
from contextlib import suppress

_ROOM_BYTES = 32 << 20


def scratch_folder() -> str:
    """The temporary folder, or shared memory when its disk is full, so that queries still answer then."""
    for find in (tempfile.gettempdir, lambda: "/dev/shm"):
        with suppress(OSError):
            if shutil.disk_usage(find()).free > _ROOM_BYTES:
                return find()
    return tempfile.gettempdir()
