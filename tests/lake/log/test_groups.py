"""Writers that meet commit in groups, and keep every promise. Each has a `Lake` of its own, as a process would."""

import gc
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from buslake.errors import ConflictError, SettingsError, UnknownOutcomeError
from buslake.lake import staging
from buslake.lake.lake import Lake
from buslake.lake.log import checkpoints, commits, markers
from buslake.lake.log.keys import COMMITS, COPIES, PENDING, STAGING, lease_key
from buslake.lake.log.records import all_files
from buslake.lake.log.snapshot import Section
from buslake.lake.upkeep.verification import verify
from tests.lake.tables import INPUTS, TABLE, VALUES, load, stage
from tests.support import sql

pytestmark = pytest.mark.parametrize("place", ["s3"], indirect=True)

TOTALS = Section("test/totals", int)


class Killed(BaseException):
    pass


def begin(place, *works):
    """A transaction for each work. Then another commit lands, so each knows that it has rivals."""
    load(Lake(place), first=[0], second=[1])
    transactions = [Lake(place).transaction("test") for _ in works]
    for transaction, work in zip(transactions, works, strict=True):
        work(transaction)
    with Lake(place).transaction("test") as rival:
        rival.commit(even_if_empty=True)
    return transactions


def adding(**owners):
    return partial(stage, **owners)


def replacing(**owners):
    return lambda transaction: (transaction.drop(owners, [TABLE]), stage(transaction, **owners))


def commit(transaction, meanwhile=None):
    """`meanwhile` happens when its offer is out, just before it tries to write the record."""
    store = transaction._store

    def create(key, data):
        del store.create
        meanwhile()
        return store.create(key, data)

    if meanwhile:
        store.create = create
    with transaction:
        transaction.commit()


def leave_offer(transaction):
    """Kill a writer when its offer is out. It gets no chance to tidy up."""

    def die(key, data):
        raise Killed

    transaction._store.create = die
    with pytest.raises(Killed):
        transaction.commit()


def rows(place):
    """The values in the lake's files, which must be all that a listing finds."""
    lake = Lake(place)
    files = [pq.ParquetFile(pa.BufferReader(lake.store.read(key))) for key in all_files(lake.snapshot())]
    assert verify(lake)[1:] == ([], [], [])
    return sorted(value for file in files for value in file.read()["v"].to_pylist())


def test_one_record_and_its_copy_hold_the_commits_of_all_who_wait(place):
    a, b, c = begin(place, adding(a=[2]), adding(b=[3]), replacing(first=[4]))
    commit(a, lambda: commit(c, lambda: commit(b)))
    lake = Lake(place)
    assert lake.log.numbers(COMMITS) == lake.log.numbers(COPIES) == [1, 2, 3]
    assert [*lake.store.walk(PENDING), *lake.store.walk(STAGING)] == []
    assert [value for (value,) in sql(place, VALUES)] == rows(place) == [1, 2, 3, 4]


def test_of_two_offers_for_one_input_one_is_taken_and_the_other_conflicts(place):
    a, twin, b = begin(place, adding(a=[2]), adding(a=[2]), adding(b=[3]))
    conflicts = []

    def commit_or_conflict(transaction, meanwhile):
        try:
            commit(transaction, meanwhile)
        except ConflictError:
            conflicts.append(transaction)

    commit_or_conflict(a, lambda: commit_or_conflict(twin, lambda: commit(b)))
    assert (len(conflicts), Lake(place).log.head().number, rows(place)) == (1, 3, [0, 1, 2, 3])


@pytest.mark.parametrize(("rival", "expected"), [(replacing(second=[3]), [2, 3]), (adding(b=[3]), [1, 2, 3])])
def test_an_offer_that_rewrites_a_file_is_prepared_again_if_a_rival_rewrote_it(place, rival, expected):
    a, b = begin(place, replacing(first=[2]), rival)
    commit(a, lambda: commit(b))
    assert rows(place) == expected


def test_a_drop_also_takes_the_rows_that_its_owner_got_while_the_offer_was_out(place):
    a, b = begin(place, lambda transaction: transaction.drop(["first"], [TABLE]), adding(first=[2]))
    commit(a, lambda: commit(b))
    assert rows(place) == [1]


def test_an_offer_that_depends_on_a_section_conflicts_with_a_new_key(place):
    a, b = begin(place, adding(a=[2]), adding(b=[3]))
    a.depend_on(INPUTS)
    with pytest.raises(ConflictError):
        commit(a, lambda: commit(b))
    assert rows(place) == [0, 1, 3]


def test_a_killed_writer_is_committed_once_and_its_second_attempt_conflicts(place):
    a, b, c, again = begin(place, adding(a=[2]), adding(b=[3]), adding(c=[4]), adding(a=[2]))
    leave_offer(a)
    commit(b)
    commit(c)
    with pytest.raises(ConflictError):
        commit(again)
    assert rows(place) == [0, 1, 2, 3, 4]


def test_a_damaged_offer_costs_no_other_writer_anything(place):
    a, b = begin(place, adding(a=[2]), adding(b=[3]))
    leave_offer(a)
    store = Lake(place).store
    [marker] = store.walk(PENDING)
    store.write(marker.key, store.read(marker.key).replace(b'"size":', b'"size":1'))
    commit(b)
    assert rows(place) == [0, 1, 3]


def test_no_one_takes_an_offer_whose_files_were_swept(place):
    a, b = begin(place, adding(a=[2]), adding(b=[3]))
    a._staging.wait()
    store = Lake(place).store
    store.each(store.delete, [entry.key for entry in store.walk(STAGING) if a.id in entry.key])
    with pytest.raises(ConflictError):
        commit(a, lambda: commit(b))
    assert rows(place) == [0, 1, 3]


def test_a_writer_without_its_lease_settles_its_offer_before_it_gives_up(place):
    a, b = begin(place, adding(a=[2]), adding(b=[3]))
    a._staging.wait()
    store = b._store
    store.delete(lease_key(a.id))
    with pytest.raises(ConflictError):
        commit(a)
    store.write(lease_key(a.id), b"")
    commit(b)
    assert rows(place) == [0, 1, 3]


@pytest.mark.parametrize("end", ["forget", "window"])
def test_an_offer_that_no_one_took_becomes_void_and_leaves_nothing(place, end, monkeypatch):
    a, b = begin(place, adding(a=[2]), adding(a=[3]))
    leave_offer(a)
    lake = Lake(place)
    if end == "forget":
        with lake.transaction("forget", b.snapshot) as transaction:
            transaction.commit(even_if_empty=True)
    else:
        monkeypatch.setattr(markers, "WINDOW", 1)
    commit(b)
    lake.snapshot()
    staging.sweep(lake.store, float("inf"))
    assert [*lake.store.walk(PENDING), *lake.store.walk(STAGING)] == []
    assert rows(place) == [0, 1, 3]


def test_a_writer_that_loses_its_store_keeps_its_files_for_whoever_took_its_offer(place):
    a, b = begin(place, adding(a=[2]), adding(b=[3]))

    def deny(*_):
        raise SettingsError("the credentials have expired")

    def taken_and_then_denied():
        commit(b)
        a._store.read = deny
        deny()

    with pytest.raises(UnknownOutcomeError, match="expired"):
        commit(a, taken_and_then_denied)
    assert rows(place) == [0, 1, 2, 3]


def test_writers_that_are_killed_and_lose_replies_add_each_input_once_and_lose_no_update(place):
    load(Lake(place), first=[0])

    def unreliable(seed):
        """A writer whose changes all stop for good at some point, and whose records sometimes get no reply."""
        lake, rng, dead = Lake(place), random.Random(seed), threading.Event()

        def change(name, *arguments):
            if dead.is_set() or rng.random() < 0.04:
                dead.set()
                raise Killed
            result = getattr(type(lake.store), name)(lake.store, *arguments)
            if name == "create" and rng.random() < 0.3:
                raise TimeoutError
            return result

        for name in ("write", "create", "upload", "move", "delete"):
            setattr(lake.store, name, partial(change, name))
        return lake

    def work(value):
        for attempt in range(200):
            with (
                suppress(Killed, ConflictError),
                unreliable(f"{value} {attempt}").transaction("test") as mine,
            ):
                if not mine.get(INPUTS, f"n{value}"):
                    stage(mine, **{f"n{value}": [value]})
                    mine.put(TOTALS, str(value % 4), (mine.get(TOTALS, str(value % 4)) or 0) + value)
                mine.commit()
                return

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [value for value in range(1, 17) for _ in range(1 + value % 2)]))
    lake = Lake(place)
    assert rows(place) == list(range(17))
    assert (sum(lake.snapshot().items(TOTALS).values()), len(all_files(lake.snapshot()))) == (136, 17)
    assert any(lake.log.recall(number).is_group for number in lake.log.numbers(COMMITS))


def test_groups_leave_checkpoints_to_one_writer_and_to_the_end_of_the_job(place, monkeypatch):
    writers = begin(place, *(adding(**{f"n{value}": [value]}) for value in range(2, 7)))
    monkeypatch.setattr(checkpoints, "CHECKPOINT_EVERY_COMMITS", 1)
    monkeypatch.setattr(commits, "_TURN_BYTES", 5 * commits._RECORD_WEIGHT)
    for writer in writers:
        commit(writer)
    lake = Lake(place)
    assert (lake.log.head().number, lake.log.checkpoints.numbers()) == (7, [5])
    lake.log.note_progress()
    assert lake.log.checkpoints.numbers() == [5, 7]


def test_a_remote_worker_does_not_read_the_log_anew_for_each_task(place):
    load(Lake(place), first=[0])
    task = pickle.dumps(Lake(place))
    pickle.loads(task).log.head()
    gc.collect()
    assert pickle.loads(task).log.known.number == 1
