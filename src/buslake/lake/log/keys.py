"""Where the lake keeps its bookkeeping."""

COMMITS = "_lake/log"
COPIES = "_lake/copies"
"""A second copy of each commit record. It stands in for a lost one, and shows that the log goes on."""
CHECKPOINTS = "_lake/checkpoints"
PENDING = "_lake/pending"
PROGRESS = "_meta/commits"
"""How many commits the log had when the last job ended."""
STAGING = "_staging"
REPLACED = "_replaced"
"""Files that another tool wrote and that we have rewritten."""
ASIDE = "_aside"
"""Files that a repair took out of the tables."""
COMMITS_PER_FOLDER = 1000


def commit_key(number: int, folder: str = COMMITS) -> str:
    return f"{folder}/{number // COMMITS_PER_FOLDER:07d}/{number:010d}.json"


def checkpoint_key(number: int) -> str:
    return f"{CHECKPOINTS}/{number:010d}.msgpack"


def marker_key(number: int, commit_id: str) -> str:
    return f"{PENDING}/{number:010d}_{commit_id}"


def lease_key(commit_id: str) -> str:
    return f"{STAGING}/{commit_id}.lease"


def number_in(key: str) -> int:
    """The commit that a record, a checkpoint or a marker is named for, or 0 if the file is none of ours."""
    name = key.rpartition("/")[2]
    is_ours = name[:10].isdecimal() and (name[10:] in (".json", ".msgpack") or name[10:11] == "_")
    return int(name[:10]) if is_ours else 0
