"""Forgotten trials are in no file, and stay out. Lost ones come back."""

import gzip
import shutil

import pytest

from tests.lake.upkeep.jobs import all_values, compact, forget, repair
from tests.mqtt.samples import ingest, message, write
from tests.support import cli, sql

WORDS = "select data->>'word' from mqtt.messages order by 1"


def line(word, trial, topic="chat", year="2022"):
    found = message({"word": word}, topic=topic)
    found["msg"]["trial_id"] = trial
    found["header"]["timestamp"] = found["header"]["timestamp"].replace("2022", year)
    return found


@pytest.fixture
def trials(tmp_path, lake):
    folder = tmp_path / "trials"
    write(folder / "a.metadata", line("secret-1", "A"), line("secret-2", "Not Set", "state"), b"{secret-3")
    ingest(lake, folder)
    write(folder / "b.metadata", line("kept-1", "B", year="2024"), line("kept-2", "B", "state", "2024"))
    ingest(lake, folder)
    compact(lake)
    return folder


@pytest.mark.parametrize(
    "selectors", [{"trial": "A"}, {"trial": "a.metadata"}, {"before": "2023-01-01"}, {"input": "a"}]
)
def test_a_forgotten_trial_is_in_no_file_and_stays_out_until_redo(trials, lake, selectors):
    selectors = {"input": trials / "a.metadata"} if "input" in selectors else selectors
    assert forget(lake, **selectors).inputs == [str(trials / "a.metadata")]
    shutil.copy(trials / "a.metadata", trials / "copy.metadata")
    assert ingest(lake, trials).forgotten == 2
    with (trials / "a.metadata").open("a") as file:
        file.write("{}\n")
    assert ingest(lake, trials).loaded == 0
    assert "secret" not in all_values(lake)
    assert (sql(lake, WORDS), sql(lake, "select trial_id from mqtt.trials")) == (
        [("kept-1",), ("kept-2",)],
        [("B",)],
    )
    (trials / "a.metadata").unlink()
    cli("ingest", trials, lake, "--redo", status=1)
    assert [word for (word,) in sql(lake, WORDS)] == ["kept-1", "kept-2", "secret-1", "secret-2"]
    assert sql(lake, "select count(*), (select count(*) from meta.rejects) from mqtt.chat") == [(2, 1)]


def test_a_file_of_several_trials_loses_only_the_one_even_when_it_grows(trials, lake):
    lines = [line("secret-4", "A"), line("kept-3", "C"), line("kept-4", "C")]
    ingest(lake, write(trials / "dump.metadata", *lines))
    forget(lake, trial="A")
    ingest(lake, write(trials / "dump.metadata", *lines, line("kept-5", "C")))
    assert "secret" not in all_values(lake)
    assert len(sql(lake, WORDS)) == 5


def test_a_forgotten_topic_table_takes_its_raw_messages_along(trials, lake):
    forget(lake, table="mqtt.state", trial="A")
    assert "secret-2" not in all_values(lake)
    assert sql(lake, WORDS) == [("kept-1",), ("kept-2",), ("secret-1",)]


def test_rejects_can_be_forgotten_alone(trials, lake):
    assert forget(lake, table="meta.rejects").rows == {"_meta/rejects": 1}
    assert len(sql(lake, WORDS)) == 4


def test_redo_loads_each_content_once_under_its_first_name(trials, lake):
    shutil.copy(trials / "b.metadata", trials / "0-copy.metadata")
    ingest(lake, trials)
    assert ingest(lake, trials, redo=True).loaded == 2
    assert sql(lake, "select file_name from mqtt.trials order by 1") == [("a.metadata",), ("b.metadata",)]
    assert len(sql(lake, WORDS)) == 4


def test_lost_rows_come_back_from_a_folder_that_has_moved(trials, lake, tmp_path):
    next(lake.glob("mqtt/messages/*.parquet")).unlink()
    moved = trials.rename(tmp_path / "moved")
    assert len(repair(lake).beyond_restoring) == 2
    assert ingest(lake, moved).loaded == 2
    assert (len(sql(lake, WORDS)), sql(lake, "select count(*) from mqtt.chat")) == (4, [(2,)])


def test_a_copy_of_a_partly_forgotten_file_does_not_bring_that_part_back(trials, lake):
    lines = [line("kept-3", "C"), line("kept-4", "C"), line("secret-4", "DDD"), b'{"secret-5" DDD']
    for name in ("dump", "its-copy"):
        ingest(lake, write(trials / f"{name}.metadata", *lines))
    forget(lake, trial="DDD")
    write(trials / "dump.metadata", *lines, line("kept-5", "C"))
    assert ingest(lake, trials).loaded == 2
    assert not [word for word in ("secret-4", "secret-5") if word in all_values(lake)]


def test_a_file_without_its_row_in_the_trials_table_still_expires(trials, lake):
    forget(lake, table="mqtt.trials")
    forget(lake, before="2023-01-01")
    assert sql(lake, WORDS) == [("kept-1",), ("kept-2",)]


def test_a_new_trial_under_the_name_of_an_expired_one_is_loaded(trials, lake):
    shutil.copy(trials / "a.metadata", trials.parent / "old.metadata")
    forget(lake, before="2023-01-01")
    assert ingest(lake, write(trials / "a.metadata", line("new", "E", year="2025"))).loaded == 1
    assert ingest(lake, trials.parent / "old.metadata").forgotten == 1


def test_after_a_redo_the_copies_of_a_forgotten_file_are_copies_again(trials, lake):
    shutil.copy(trials / "b.metadata", trials / "0-copy.metadata")
    ingest(lake, trials)
    forget(lake, trial="B")
    summary = ingest(lake, trials, redo=True)
    assert (summary.forgotten, summary.duplicates, len(sql(lake, WORDS))) == (0, 1, 4)


@pytest.mark.parametrize("lost", ["messages", "*"])
@pytest.mark.parametrize(("trial", "left"), [("A", ["b"]), ("B", ["a1", "a2", "no-id"])])
def test_a_trial_that_is_forgotten_while_its_rows_are_lost_stays_out_alone(tmp_path, lake, lost, trial, left):
    lines = [line("a1", "A"), line("a2", "A"), line("no-id", "Not Set"), line("b", "B")]
    dump = write(tmp_path / "dump.metadata", *lines)
    ingest(lake, dump)
    for path in list(lake.glob(f"mqtt/{lost}/*.parquet")):
        path.unlink()
    repair(lake)
    forget(lake, trial=trial)
    ingest(lake, dump)
    assert sql(lake, WORDS) == [(word,) for word in left]


def test_a_repair_does_not_go_back_past_a_forgotten_trial(trials, lake):
    forget(lake, trial="A")
    for path in list(lake.glob("_lake/*/*/0000000002.json")):
        path.unlink()
    repair(lake)
    ingest(lake, trials)
    assert sql(lake, WORDS) == [("kept-1",), ("kept-2",)]


@pytest.mark.parametrize("selectors", [{"trial": "A"}, {"before": "2023-01-01"}])
def test_files_that_a_repair_moved_aside_go_although_no_record_names_their_input(tmp_path, lake, selectors):
    old = write(tmp_path / "old.metadata", line("secret", "A"))
    ingest(lake, old)
    shutil.rmtree(lake / "_lake")
    repair(lake)
    ingest(lake, old.rename(tmp_path / "moved.metadata"))
    assert len(forget(lake, **selectors).spare_files) == 3
    assert "secret" not in all_values(lake)


def test_an_expired_trial_stays_out_when_it_is_edited_or_packed(trials, lake):
    forget(lake, before="2023-01-01")
    edited = write(trials / "a.metadata", line("secret-9", "A"))
    assert ingest(lake, edited).forgotten == 1
    edited.write_bytes(gzip.compress(edited.read_bytes()))
    assert ingest(lake, edited).forgotten == 1


def test_a_name_that_is_forgotten_after_it_expired_stays_out_whatever_it_holds(trials, lake):
    forget(lake, before="2023-01-01")
    forget(lake, trial="a.metadata")
    assert ingest(lake, write(trials / "a.metadata", line("new", "E", year="2025"))).loaded == 0
