"""Seeded damage to a lake of all three sources. BUSLAKE_FUZZ=10 runs ten times as many seeds."""

import os
import random
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import duckdb
import pytest

import buslake
from buslake.errors import BuslakeError
from buslake.jobs.runner import Runner
from buslake.jobs.upkeep.map import run as map_lake
from buslake.lake.lake import Lake
from buslake.lake.log.records import table_of
from buslake.lake.upkeep.verification import verify
from buslake.settings import LakeSettings
from buslake.storage import open_store
from tests.lake.upkeep.jobs import compact, copy, repair, rows_of
from tests.lake.upkeep.site import ROUNDS, site_in

SEEDS = range(int(os.environ.get("BUSLAKE_FUZZ", "1")))
# These tell when and in which commit a row was stored, which a second capture cannot repeat.
OF_THE_COMMIT = ("update_id", "rejected_at")
# The first three tell of commits too. The others only recombine views that are compared, and are slow to plan.
LEFT_OUT = ("neutron.updates", "neutron.streams", "neutron.workspaces")
LEFT_OUT += ("can.", "neutron.converted_", "neutron.spectrum_geometry")


def by_sql(lake):
    """A digest of each table that can be read, and of each source's rejects."""
    answers = {}
    with suppress(BuslakeError), buslake.connect(lake) as connection:
        names = [name for (name,) in connection.sql("select name from meta.tables").fetchall()]
        tables = [name for name in names if not name.startswith(LEFT_OUT)]
        tables += [f"(from meta.rejects where kind = '{kind}')" for kind in ("can", "mqtt", "neutron")]
        for table in tables:
            rows = f"select columns(lambda c: c not in {OF_THE_COMMIT}) from {table}"
            try:
                answers[table] = connection.sql(
                    f"select count(*), sum(hash(x::varchar)) from ({rows}) x"
                ).fetchall()
            except duckdb.Error as error:
                assert "run buslake repair" in str(error)  # noqa: PT017
    return answers


def by_listing(lake):
    store, tables = open_store(str(lake)), defaultdict(list)
    for entry in store.walk():
        if entry.key.endswith(".parquet") and not entry.key.startswith(("_aside", "neutron/updates")):
            for row in rows_of(store.read(entry.key)):
                tables[table_of(entry.key)].append(
                    repr([row[c] for c in sorted(row) if c not in OF_THE_COMMIT])
                )
    return {table: sorted(rows) for table, rows in tables.items()}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Copies of a lake before its last round, after it, and after a compaction, with what they hold."""
    folder = tmp_path_factory.mktemp("site")
    with site_in(folder) as site, pytest.MonkeyPatch.context() as patch:
        patch.setattr("buslake.lake.log.checkpoints.CHECKPOINT_EVERY_COMMITS", 9)
        patch.setattr("buslake.lake.log.checkpoints.RECENT_BYTES", 700)
        for number in range(ROUNDS):
            if number == ROUNDS - 1:
                copy(folder / "lake", folder / "earlier")
            site.arrive()
            for job in site.jobs:
                job(folder / "lake")
        copy(folder / "lake", folder / "compacted")
        assert compact(folder / "compacted").files_merged > 30
        patch.undo()
        clean = folder / "clean"
        for job in site.jobs:
            job(clean)
        answers = [by_sql(folder / name) for name in ("earlier", "clean")]
        assert by_sql(folder / "lake") == by_sql(folder / "compacted") == answers[1]
        assert len(answers[1]) > 40
        yield SimpleNamespace(site=site, folder=folder, answers=answers, listing=by_listing(clean))


def keys(store, start, end):
    return sorted(
        entry.key for entry in store.walk() if entry.key.startswith(start) and entry.key.endswith(end)
    )


def spoil(store, key, rng):
    data = bytearray(store.read(key))
    if rng.random() < 0.3:
        del data[rng.randrange(len(data)) :]
    else:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    store.write(key, bytes(data))


def missing_files(store, rng, earlier):
    files = keys(store, "", ".parquet")
    for key in rng.sample(files, rng.choice([1, 4, len(files) // 3])):
        store.delete(key)


def altered_files(store, rng, earlier):
    files = keys(store, "", ".parquet")
    for key in rng.sample(files, rng.choice([1, 4, len(files) // 3])):
        spoil(store, key, rng)


def all_files_gone(store, rng, earlier):
    store.each(store.delete, keys(store, "", ".parquet"))


def stray_files(store, rng, earlier):
    for key in rng.sample(keys(store, "", ".parquet"), 3):
        store.write(key.replace(".parquet", rng.choice([" (1).parquet", "0.parquet"])), store.read(key))


def one_record(store, rng, earlier):
    key = rng.choice(keys(store, "_lake/log", ".json")[-10:])
    spoil(store, key, rng) if rng.random() < 0.5 else store.delete(key)


def record_and_its_copy(store, rng, earlier):
    store.each(store.delete, keys(store, "_lake/checkpoints", "")[rng.randrange(2) :])
    key = rng.choice(keys(store, "_lake/log", ".json")[-12:-1])
    for its in (key, key.replace("/log/", "/copies/")):
        spoil(store, its, rng) if rng.random() < 0.5 else store.delete(its)


def checkpoints(store, rng, earlier):
    for key in keys(store, "_lake/checkpoints", "")[rng.randrange(2) :]:
        spoil(store, key, rng) if rng.random() < 0.7 else store.delete(key)


def shards(store, rng, earlier):
    files = keys(store, "_lake/shards", "")
    for key in rng.sample(files, len(files) // 2):
        spoil(store, key, rng) if rng.random() < 0.7 else store.delete(key)


def lost_log(store, rng, earlier):
    store.each(store.delete, keys(store, "_lake/", ""))


def copied_beside_a_writer(store, rng, earlier):
    """Some folders were copied before the writer's work, and the others after it."""
    folders = sorted({key.rpartition("/")[0] for source in (store, earlier) for key in keys(source, "", "")})
    early = {folder for folder in folders if rng.random() < 0.4}
    for key in keys(store, "", ""):
        if key.rpartition("/")[0] in early:
            store.delete(key)
    for key in keys(earlier, "", ""):
        if key.rpartition("/")[0] in early:
            store.write(key, earlier.read(key))


DAMAGE = [
    missing_files,
    altered_files,
    all_files_gone,
    stray_files,
    one_record,
    record_and_its_copy,
    checkpoints,
    shards,
    lost_log,
    copied_beside_a_writer,
]


def damage_and_repair(history, lake, damage, state, seed):
    rng = random.Random(f"{damage.__name__} {state} {seed}")
    copy(history.folder / state, lake)
    damage(
        open_store(lake), rng, open_store(str(history.folder / ("earlier" if state == "lake" else "lake")))
    )
    right = history.answers if damage is copied_beside_a_writer else history.answers[1:]

    def check_answers():
        answers = by_sql(lake)
        assert [
            name for name, answer in answers.items() if all(answer != known.get(name) for known in right)
        ] == []
        return answers

    if damage in (stray_files, one_record, checkpoints):
        assert check_answers() == history.answers[1], "this damage costs no query"
    commands = [compact, lambda _: map_lake(LakeSettings(lake=lake), Runner()), *history.site.jobs]
    for command in [lambda _: None, *rng.sample(commands, 3)]:
        with suppress(BuslakeError):
            command(lake)
        check_answers()
    preview = repair(lake, dry_run=True)
    summary = repair(lake)
    assert (summary.beyond_restoring, summary.failures) == ([], [])
    assert (preview.missing, preview.altered, preview.stray) == (
        summary.missing,
        summary.altered,
        summary.stray,
    )
    assert verify(Lake(lake))[1:] == ([], [], [])
    for job in history.site.jobs:
        assert not getattr(job(lake), "failures", None)
    assert by_sql(lake) == history.answers[1]
    assert by_listing(lake) == history.listing
    assert repair(lake).lines() == ["Found nothing to repair."]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("state", ["lake", "compacted"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_answer_is_wrong_and_a_repair_and_a_rerun_give_the_clean_lake(
    history, tmp_path, damage, state, seed
):
    damage_and_repair(history, str(tmp_path / "lake"), damage, state, seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("place", ["s3"], indirect=True)
@pytest.mark.parametrize(
    "damage", [missing_files, altered_files, record_and_its_copy, copied_beside_a_writer]
)
def test_the_same_holds_on_an_object_store(history, place, damage, seed):
    damage_and_repair(history, place, damage, ["compacted", "lake"][seed % 2], seed + 100)
