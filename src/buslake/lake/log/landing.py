"""Getting a prepared commit into the log: by itself, or in a group with those of other writers.

There is no leader to elect or to wait for. Each writer leaves its offer, reads those of the others, and tries to
write the next record with all of them. One wins, and the others nearly always find themselves in its record. So a
commit takes about the same few round trips however many writers there are.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from buslake.errors import ConflictError
from buslake.lake.log.commits import CommitLog, unknown_outcome
from buslake.lake.log.groups import Offer, combine
from buslake.lake.log.keys import lease_key
from buslake.lake.log.markers import NO_OFFER, WINDOW, Marker, Standing, list_markers
from buslake.lake.log.publish import publish
from buslake.lake.log.snapshot import EVERY_COMMIT, Commit, Snapshot
from buslake.retries import with_retries
from buslake.storage.base import new_stamp

_GROUP_BYTES = 4 << 20


class Landing:
    """One try of a commit that was prepared on `base`. It ends when the commit has landed or is void."""

    def __init__(self, log: CommitLog, base: Snapshot, offer: Offer, check_lease: Callable[[], None]) -> None:
        self.marker = Marker(base.number + 1, offer.commit.id)
        self._log = log
        self._base = base
        self._offer = offer
        self._check_lease = check_lease

    def alone(self, insists: bool) -> Standing:
        """Write a record with this commit only. If it `insists`, try the next numbers too while it is open."""
        self._log.store.write(self.marker.key, NO_OFFER)
        self._check_lease()
        head = self._base
        while not (record := self._log.append(head, self._offer.commit)):
            if not insists or self._standing(head := self._log.follow()) != "open":
                return "void"
        return record

    def together(self) -> Standing:
        """Offer the commit to other writers, and take theirs along.

        An offer cannot be taken back, since another writer may have read it. So no error is transient from here on.
        """
        try:
            with_retries("the commit", partial(self._log.store.write, self.marker.key, self._offer.encode()))
            while (standing := with_retries("the commit", self._round)) == "open":
                pass
        except OSError as error:
            raise unknown_outcome(error) from error
        if standing == "unknown":
            raise unknown_outcome("The record that would tell is damaged.")
        return standing

    def _round(self) -> Standing:
        """Try for the next number. The log is followed beside each request, so that the number is fresh."""
        log = self._log
        listing, is_leased = log.start(partial(list_markers, log)), log.start(self._is_leased)
        if (standing := self._standing(head := log.follow())) != "open":
            return standing
        if not is_leased():  # a record that is no group settles whether another writer has taken the offer
            if empty := log.append(head, self._empty_commit()):
                publish(log, Marker(empty.number, empty.commit.id), empty)
            return self._standing(log.known)
        others = [(marker, self._fetch(marker)) for marker in self._waiting(listing(), head)]
        if others and (standing := self._standing(head := log.follow())) != "open":
            return standing
        offers = [
            offer
            for marker, fetched in others
            if marker.first <= head.number + 1
            and marker.standing(log, head.number) == "open"
            and (offer := fetched())
            and marker.standing(log, head.number, offer.needs) == "open"
        ]
        group = combine(self._offer.commit, offers)
        return log.append(head, group, has_rivals=bool(others)) or self._standing(log.known)

    def _standing(self, head: Snapshot) -> Standing:
        if head.number < self._base.number:  # the lake was made anew
            return "void"
        return self.marker.standing(self._log, head.number, self._offer.needs)

    def _is_leased(self) -> bool:
        try:
            self._check_lease()
        except ConflictError:
            return False
        return True

    def _empty_commit(self) -> Commit:
        own = self._offer.commit
        changes = {EVERY_COMMIT: own.changes[EVERY_COMMIT]}
        return replace(own, id=new_stamp(), changes=changes, moves=[], deletes=[])

    def _waiting(self, markers: list[Marker], head: Snapshot) -> list[Marker]:
        """The other writers' offers that are worth reading."""
        chosen, room = [], _GROUP_BYTES
        for marker in markers:
            is_offer = len(NO_OFFER) < marker.size <= room and marker.id != self.marker.id
            is_recent = head.number < marker.first + WINDOW
            if is_offer and is_recent and marker.standing(self._log, head.number) == "open":
                chosen.append(marker)
                room -= marker.size
        return chosen

    def _fetch(self, marker: Marker) -> Callable[[], Offer | None]:
        """Begin to read another writer's offer. Its lease is checked here, as that writer may not have done so yet."""
        store = self._log.store
        data = self._log.start(partial(store.read_if_present, marker.key))
        is_leased = self._log.start(partial(store.exists, lease_key(marker.id)))

        def fetched() -> Offer | None:
            try:
                offer = Offer.decode(data() or b"")
                own_format = self._offer.commit.format
                is_sound = offer and (offer.commit.id, offer.commit.format) == (marker.id, own_format)
                return offer if offer and is_sound and (not offer.commit.moves or is_leased()) else None
            except OSError:  # its own writer will see to it
                return None

        return fetched
