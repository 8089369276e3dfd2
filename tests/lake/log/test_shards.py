"""Large sections lie in shards. Here a few records make a section large."""

import errno
import itertools
import random
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from buslake.errors import ConflictError, DamagedLakeError
from buslake.lake.lake import Lake
from buslake.lake.log import checkpoints
from buslake.lake.log.records import DataFile, files_of
from buslake.lake.log.shard_files import ShardFiles
from buslake.lake.log.snapshot import Commit, Section, Snapshot
from buslake.lake.log.summaries import table_totals
from buslake.lake.upkeep.repair import Repair
from buslake.lake.upkeep.verification import verify
from buslake.storage.local import LocalStore
from tests.lake.shards import shrink_shards

NOTES = Section("notes", str)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    shrink_shards(monkeypatch)


def put(lake, records):
    with lake.transaction("test") as transaction:
        for key, text in records.items():
            transaction.put(NOTES, key, text)
        transaction.commit()
    lake.log.write_checkpoint(lake.log.head())
    return records


def notes(count, seed=0):
    rng = random.Random(seed)
    return {f"{number * 37 % count:03d}": rng.randbytes(40).hex() for number in range(count)}


def shard_files(folder):
    return sorted(folder.glob("_lake/shards/a/*"))


@pytest.mark.parametrize("seed", range(3))
def test_a_section_behaves_like_a_dictionary_however_it_is_cut(tmp_path, seed):
    rng, store, model = random.Random(seed), checkpoints.Checkpoints(LocalStore(str(tmp_path))), {}
    section, snapshot, gone = files_of("table"), store.newest_sound([]), set()
    keys = [f"{number:03d}" for number in range(150)]
    for step in range(30):
        changes = {}
        for key in list(model) if step == 20 else rng.sample(keys, rng.choice([1, 3, 30])):
            if key in model and (step == 20 or rng.random() < 0.3):
                del model[key]
                gone.add(key)
                changes[key] = None
            else:
                changes[key] = model[key] = DataFile(step, rng.randbytes(8).hex(), (("owner", int(key)),))
        raw = {key: msgspec.Raw(msgspec.json.encode(record)) for key, record in changes.items()}
        commit = Commit(
            format=2, id=str(step), job="", time="", changes={section.name: raw}, moves=[], deletes=[]
        )
        snapshot = snapshot.after([commit], 0)
        if rng.random() < 0.5:
            store.write(snapshot)
            snapshot = store.newest_sound(store.numbers())
        found = snapshot.items(section)
        assert found == model
        assert [key for key in found if key not in gone] == [key for key in model if key not in gone]
        assert [snapshot.get(section, key) for key in keys] == [model.get(key) for key in keys]
        assert snapshot.names("files/") == ["table"] * bool(model)
        totals = (len(model), sum(map(int, model)), sum(file.size for file in model.values()))
        assert table_totals(snapshot, "table") == totals
    assert len(shard_files(tmp_path)) > 5


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_on_a_network_each_shard_is_fetched_once(place, monkeypatch):
    expected, read, reads = put(Lake(place), notes(100)), ShardFiles.read, []
    monkeypatch.setattr(ShardFiles, "read", lambda files, name: reads.append(name) or read(files, name))
    snapshot = Lake(place).snapshot()
    assert snapshot.items(NOTES) == snapshot.items(NOTES) == expected
    assert sorted(reads) == sorted(snapshot.base.files()) != []


def test_one_record_costs_one_shard_and_its_checkpoint_rewrites_at_most_that(tmp_path, monkeypatch):
    put(Lake(str(tmp_path)), notes(100))
    before, read, reads = shard_files(tmp_path), ShardFiles.read, []
    monkeypatch.setattr(ShardFiles, "read", lambda files, name: reads.append(name) or read(files, name))
    lake = Lake(str(tmp_path))
    assert lake.snapshot().get(NOTES, "050") == notes(100)["050"]
    put(lake, {"050": random.randbytes(200).hex()})
    assert len(before) > 8
    assert len(set(reads)) == 1
    assert len(shard_files(tmp_path)) <= len(before) + 2


def test_an_old_snapshot_stays_readable_for_a_while_and_then_its_files_go(tmp_path, monkeypatch):
    lake = Lake(str(tmp_path))
    first = put(lake, notes(20))
    old = Lake(str(tmp_path)).snapshot()
    for seed in range(1, 4):
        put(lake, notes(20, seed))
    assert old.items(NOTES) == first
    monkeypatch.setattr(checkpoints, "GRACE_SECONDS", -5)
    put(lake, notes(20, 4))
    named = {
        name
        for number in lake.log.checkpoints.numbers()
        for name in lake.log.checkpoints.read(number).files()
    }
    assert {path.name for path in shard_files(tmp_path)} == named
    with pytest.raises(ConflictError):
        old.items(NOTES)


@pytest.mark.parametrize("copies", ["a", "b", "ab"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_shard_is_reported_and_repaired_and_never_gives_wrong_records(tmp_path, copies, damage):
    expected = put(Lake(str(tmp_path)), notes(20)) | put(Lake(str(tmp_path)), {"zzz": "last"})
    keys = [f"_lake/shards/{copy}/{shard_files(tmp_path)[0].name}" for copy in copies]
    for key in keys:
        damage(tmp_path / key)
    if copies == "ab" and damage is not Path.unlink:
        with pytest.raises(DamagedLakeError, match="run buslake repair"):
            Lake(str(tmp_path)).snapshot().items(NOTES)
    else:
        assert Lake(str(tmp_path)).snapshot().items(NOTES) == expected
    problems = verify(Lake(str(tmp_path)))
    assert problems.missing + problems.altered == keys
    Repair(str(tmp_path), [], lambda *_: False, dry_run=False).run()
    assert verify(Lake(str(tmp_path))) == (0, [], [], [])
    assert Lake(str(tmp_path)).snapshot().items(NOTES) == expected


def test_a_shard_that_the_disk_cannot_read_is_taken_from_its_copy_and_written_again(tmp_path, monkeypatch):
    expected = put(Lake(str(tmp_path)), notes(20))
    key, read = f"_lake/shards/a/{shard_files(tmp_path)[0].name}", LocalStore.read
    (tmp_path / key).write_bytes(b"bad sector")

    def read_unless_bad(store, key):
        if (data := read(store, key)) == b"bad sector":
            raise OSError(errno.EIO, "Input/output error")
        return data

    monkeypatch.setattr(LocalStore, "read", read_unless_bad)
    assert Lake(str(tmp_path)).snapshot().items(NOTES) == expected
    assert verify(Lake(str(tmp_path))).altered == [key]
    Repair(str(tmp_path), [], lambda *_: False, dry_run=False).run()
    assert verify(Lake(str(tmp_path))) == (0, [], [], [])


def test_of_two_writers_of_one_checkpoint_both_go_on_from_the_stored_one(tmp_path):
    with Lake(str(tmp_path)).transaction("test") as transaction:
        for key, text in notes(20).items():
            transaction.put(NOTES, key, text)
        transaction.commit()
    logs = [Lake(str(tmp_path)).log for _ in range(2)]
    for log, head in [(log, log.head()) for log in logs]:
        log.write_checkpoint(head)
    assert logs[0].known.base.files() == logs[1].known.base.files() != []


def test_a_forget_spares_the_files_of_a_later_checkpoint_that_is_being_written(tmp_path):
    put(Lake(str(tmp_path)), notes(20))
    forgetting, lake = Lake(str(tmp_path)).log, Lake(str(tmp_path))
    head, create = forgetting.head(), lake.store.create

    def create_after_the_sweep(key, data):
        if key.endswith(".msgpack"):
            forgetting.write_checkpoint(head, keep_older=False)
        return create(key, data)

    lake.store.create = create_after_the_sweep
    expected = put(lake, notes(20, seed=1))
    assert verify(Lake(str(tmp_path))) == (0, [], [], [])
    assert lake.snapshot().items(NOTES) == expected


def test_no_sound_checkpoint_gives_way_to_one_whose_files_are_gone(tmp_path):
    lake = Lake(str(tmp_path))
    put(lake, {"a": "small"})
    put(lake, notes(20))
    shutil.rmtree(tmp_path / "_lake/shards")
    with pytest.raises(ConflictError):
        put(lake, {"zzz": "last"})
    assert Lake(str(tmp_path)).snapshot().base.number == 1


class Killed(BaseException):
    pass


def test_a_lake_of_format_1_is_whole_wherever_its_migration_is_killed(tmp_path, monkeypatch):
    def state(snapshot: Snapshot):
        names = [name for name in snapshot.names("") if name not in ("runs", NOTES.name)]
        return {name: list(snapshot.items(Section(name, object)).items()) for name in names}

    monkeypatch.setattr(checkpoints, "RECENT_BYTES", 500)
    original = Path(__file__).parents[1] / "format-1"
    expected, steps_left = state(Lake(str(original)).log.head()), [-1]

    def fatal(method):
        def call(*arguments):
            steps_left[0] -= steps_left[0] > 0
            if steps_left[0] == 0:
                raise Killed
            return method(*arguments)

        return call

    for name in ("write", "create", "delete"):
        monkeypatch.setattr(LocalStore, name, fatal(getattr(LocalStore, name)))
    for step in itertools.count(1):
        folder = shutil.copytree(original / "_lake", tmp_path / str(step) / "_lake").parent
        steps_left[0] = step
        with suppress(Killed):
            put(Lake(str(folder)), {"a": "1"})
        was_killed, steps_left[0] = steps_left[0] == 0, -1
        assert state(Lake(str(folder)).snapshot()) == expected
        put(Lake(str(folder)), {"b": "2"})
        migrated = Lake(str(folder)).snapshot()
        assert state(migrated) == expected
        assert migrated.base.format == 2
        assert migrated.base.files()
        if not was_killed:
            break
    assert step > 8
