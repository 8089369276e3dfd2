"""Records that hold the commits of several transactions.

A writer that meets others puts an *offer* in its marker: its commit, and what must not change before it. Whoever
writes the next record takes along each offer that still holds. Whether one does follows from the log alone, so
all writers agree on it without a word between them, and no offer is taken twice.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from buslake.lake.log.records import DataFile
from buslake.lake.log.snapshot import DELETED, Changes, Commit

GROUP = "lake/group"
"""The section in which a record names its members. A record that does not change it has only its writer's commit."""
_MEMBERS = "members"
_CHECKSUM_BYTES = 16


class Needs(msgspec.Struct):
    """What must not change between the state that a commit was prepared on and its place in the log."""

    keys: dict[str, set[str]]
    """By section."""
    sections: set[str]
    owners: dict[str, set[str]]
    """By section of files, the owners whose rows the commit drops, and who must get no others."""

    def clash(self, changes: Changes) -> bool:
        return any(
            name in self.sections
            or not records.keys().isdisjoint(self.keys.get(name, ()))
            or (name in self.owners and not self.owners[name].isdisjoint(_owners(records.values())))
            for name, records in changes.items()
        )


class Offer(msgspec.Struct):
    commit: Commit
    needs: Needs

    def encode(self) -> bytes:
        body = msgspec.json.encode(self)
        return xxhash.xxh3_64_hexdigest(body).encode() + body

    @classmethod
    def decode(cls, data: bytes) -> "Offer | None":
        """None for one that is damaged or of another release, which is then left to its own writer."""
        body = memoryview(data)[_CHECKSUM_BYTES:]
        if xxhash.xxh3_64_hexdigest(body).encode() != data[:_CHECKSUM_BYTES]:
            return None
        try:
            return msgspec.json.decode(body, type=cls)
        except msgspec.MsgspecError:
            return None


class Record(NamedTuple):
    """A record of the log, with the transactions in it."""

    number: int
    commit: Commit
    size: int
    members: dict[str, tuple[int, int]]
    """By transaction, how many of the moves and of the deletions are its own, in their order."""

    @classmethod
    def of(cls, number: int, commit: Commit, size: int) -> "Record":
        if GROUP not in commit.changes:
            return cls(number, commit, size, {commit.id: (len(commit.moves), len(commit.deletes))})
        members = msgspec.json.decode(commit.changes[GROUP][_MEMBERS], type=dict[str, tuple[int, int]])
        return cls(number, commit, size, members)

    @property
    def is_group(self) -> bool:
        return GROUP in self.commit.changes

    def share_of(self, member: str) -> Commit:
        """The commit with only one member's moves and deletions."""
        commit, moves, deletes = self.commit, 0, 0
        for other, (more_moves, more_deletes) in self.members.items():
            if other == member:
                return replace(
                    commit,
                    id=member,
                    moves=commit.moves[moves : moves + more_moves],
                    deletes=commit.deletes[deletes : deletes + more_deletes],
                )
            moves, deletes = moves + more_moves, deletes + more_deletes
        raise KeyError(member)


def combine(own: Commit, offers: Iterable[Offer]) -> Commit:
    """One record that has the effect of `own`, and then of each offer that does not clash with those before it."""
    members: list[Commit] = []
    changes: Changes = {}

    def take(commit: Commit) -> None:
        members.append(commit)
        for name, records in commit.changes.items():
            changes.setdefault(name, {}).update(records)

    take(own)
    for offer in offers:
        if not offer.needs.clash(changes):
            take(offer.commit)
    shares = {member.id: (len(member.moves), len(member.deletes)) for member in members}
    return replace(
        own,
        changes=changes | {GROUP: {_MEMBERS: msgspec.Raw(msgspec.json.encode(shares))}},
        moves=[move for member in members for move in member.moves],
        deletes=[key for member in members for key in member.deletes],
    )


def _owners(files: Iterable[msgspec.Raw]) -> set[str]:
    return {
        owner for raw in files if raw != DELETED for owner, _ in msgspec.json.decode(raw, type=DataFile).parts
    }
