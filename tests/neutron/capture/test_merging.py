"""A capture merges its own small files, and keeps the lake's promises while it does."""

import itertools
import shutil
import threading
import time

import duckdb
import pyarrow as pa
import pyarrow.dataset
import pytest

from buslake.lake import copying
from buslake.lake.lake import Lake
from buslake.lake.log.records import files_of
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.parquet.selection import Rows, is_in
from buslake.lake.upkeep import tiers
from buslake.neutron.capture.merger import EVERY_UPDATES, Merger
from buslake.neutron.rows import file_name
from buslake.neutron.tables import EVENTS, LOGS
from tests.lake.upkeep.jobs import all_values, forget, repair
from tests.support import wait_until


def files(lake, table):
    return Lake(str(lake)).log.head().items(files_of(table.folder))


def listed(lake, table, column):
    return sorted(pyarrow.dataset.dataset(lake / table.folder).to_table([column])[column].to_pylist())


def test_a_running_capture_merges_beside_a_reader_and_a_kill_loses_and_doubles_nothing(beamline):
    beamline.start("1", 0)
    sent, enough = [], threading.Event()

    def stream():
        for pixel in itertools.takewhile(lambda _: not enough.is_set(), itertools.count()):
            beamline.pulse(1, pixel)
            sent.append(pixel)
            time.sleep(0.005)

    def has_merged():
        pixels = beamline.pixels()
        assert pixels == list(range(len(pixels)))
        return (
            beamline.sql("SELECT count(*) FROM neutron.updates")[0][0]
            > len(files(beamline.lake, EVENTS)) + 40
        )

    sender = threading.Thread(target=stream)
    with beamline.running("--update-every", "0.005"):
        beamline.wait_for("SELECT count(*) FROM neutron.runs")
        sender.start()
        try:
            wait_until(has_merged)
        finally:
            enough.set()
            sender.join()
    assert not beamline.capture().failed
    assert beamline.by_run() == {"1": sent}
    assert listed(beamline.lake, EVENTS, "pixel_id") == sent


def test_merged_updates_are_forgotten_and_restored_one_by_one(beamline, monkeypatch):
    monkeypatch.setattr(tiers, "FILES_PER_TIER", 2)
    for name, start, pixel in (("secret", 0, 7771), ("kept", 100, 3)):
        beamline.start(name, start)
        beamline.pulse(start + 1, pixel)
        summary = beamline.capture(grace=0)
    assert summary.files_merged
    assert len(files(beamline.lake, EVENTS)) == 1
    with duckdb.connect(beamline.lake / "buslake.duckdb", read_only=True) as client:
        assert client.sql("SELECT count(*) FROM neutron.events").fetchall() == [(2,)]
    shutil.rmtree(beamline.lake / EVENTS.folder)
    repair(beamline.lake)
    assert not beamline.capture().failed
    assert beamline.by_run() == {"secret": [7771], "kept": [3]}
    assert len(files(beamline.lake, EVENTS)) == 1
    forget(beamline.lake, run="secret")
    assert beamline.by_run() == {"kept": [3]}
    assert "'pixel_id': 7771" not in all_values(beamline.lake)


class Site:
    """A lake with ten small files of a stream and one of another, and a merger that is not yet due."""

    def __init__(self, folder):
        self.folder, self.lake = folder, Lake(str(folder))
        self.stop, self.remapped = threading.Event(), threading.Event()
        with self.lake.transaction("test") as transaction:
            for value in range(11):
                owner = "x/event" if value < 10 else "y/event"
                transaction.write(LOGS.folder, file_name(), pa.table({"value": [value]}), owner, Encoding())
            transaction.commit()
        self.merger = Merger(self.lake, "x/event", "X", self.stop, self.remapped.set)

    def state(self):
        assert not list(self.folder.glob("_staging/*"))
        return len(files(self.folder, LOGS)), listed(self.folder, LOGS, "value")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def while_copying(monkeypatch, action):
    """Do something once, when a merge has read its files and not yet committed."""
    copy_rows = copying.copy_rows

    def copy_then_act(*arguments):
        monkeypatch.setattr(copying, "copy_rows", copy_rows)
        copy_rows(*arguments)
        action()

    monkeypatch.setattr(copying, "copy_rows", copy_then_act)


def test_capture_never_waits_for_a_merge_and_the_mapping_follows_it(site, monkeypatch):
    went_on = threading.Event()
    while_copying(monkeypatch, lambda: went_on.wait(30))
    for _ in range(3 * EVERY_UPDATES):
        site.merger.count_update()
    assert len(files(site.folder, LOGS)) == 11
    went_on.set()
    assert site.remapped.wait(30)
    site.merger.close()
    assert site.state() == (2, list(range(11)))


def test_a_merge_does_not_bring_back_rows_that_were_dropped_meanwhile(site, monkeypatch):
    def drop():
        with Lake(str(site.folder)).transaction("forget") as transaction:
            transaction.drop_rows(LOGS.folder, Rows(conditions=(is_in("value", [0]),)))
            transaction.commit()

    while_copying(monkeypatch, drop)
    site.merger.finish()
    assert site.state() == (10, list(range(1, 11)))


def test_a_request_to_stop_abandons_a_merge_and_leaves_nothing_behind(site):
    site.stop.set()
    site.merger.finish()
    assert site.state() == (11, list(range(11)))


def test_a_damaged_file_is_reported_once_and_not_copied(site):
    before = files(site.folder, LOGS)
    path = site.folder / next(iter(before))
    path.write_bytes(path.read_bytes().replace(b"value", b"VALUE"))
    site.merger.finish()
    site.merger.finish()
    assert [path.name in text for text in site.merger.damage] == [True]
    assert files(site.folder, LOGS) == before
