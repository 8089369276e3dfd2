"""What every kind of store promises, and what a disk adds."""

import ctypes
import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from buslake.storage import open_store


def test_a_listing_resumes_after_any_key(place):
    store = open_store(place)
    keys = ["a-b", "a.b/c", "a/b", "a/c/d", "a0", "b", "é #1/x"]
    for key in keys:
        store.write(key, b"1")
    for after in ["", "a", "a/c", "b/x", *keys]:
        later = [key for key in keys if key > after]
        assert sorted(entry.key for entry in store.walk(after=after)) == later
        assert sorted(entry.key for entry in store.walk("a", after)) == [k for k in later if k[:2] == "a/"]


def test_a_range_ends_where_the_file_does(place):
    store = open_store(place)
    store.write("a", b"0123")
    store.write("empty", b"")
    ranges = {(1, 3): b"12", (2, 1 << 40): b"23", (4, 9): b"", (7, 9): b"", (2, 2): b"", (3, 1): b""}
    assert {span: store.read_range("a", *span) for span in ranges} == ranges
    assert store.read_range("empty", 0, 9) == b""
    with pytest.raises(FileNotFoundError):
        store.read_range("absent", 0, 9)


def test_a_ranged_reader_behaves_like_a_file(place):
    store = open_store(place)
    store.write("a", b"0123456789")
    with store.open_ranged(store.stat("a")) as file:
        assert (file.read(2), file.seek(3, io.SEEK_CUR), file.read(1), file.tell()) == (b"01", 5, b"5", 6)
        assert (file.read(), file.read(1)) == (b"6789", b"")
        assert (file.seek(-2, io.SEEK_END), file.read(50)) == (8, b"89")


def test_a_move_without_a_source_fails_even_if_the_target_exists(place):
    store = open_store(place)
    store.write("b", b"1")
    with pytest.raises(FileNotFoundError):
        store.move("a", "b")
    assert store.read("b") == b"1"


def test_a_move_of_an_upload_that_another_has_moved_fails_too(place):
    store = open_store(place)
    (draft := store.scratch()).write_bytes(b"1")
    store.upload(draft, "a")
    open_store(place).move("a", "b")
    with pytest.raises(FileNotFoundError):
        store.move("a", "b")
    assert store.read("b") == b"1"


def test_racing_moves_of_one_file_leave_it_whole_at_its_target(place):
    store = open_store(place)

    def move(number):
        with suppress(FileNotFoundError):
            store.move(f"from/{number}", f"to/{number}")

    with ThreadPoolExecutor(6) as threads:
        for number in range(10):
            store.write(f"from/{number}", b"x" * number)
            list(threads.map(move, [number] * 6))
    assert sorted(entry[:2] for entry in store.walk()) == [(f"to/{n}", n) for n in range(10)]


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO])
def test_a_folder_that_cannot_be_listed_is_reported_or_else_raises(tmp_path, monkeypatch, number):
    store = open_store(str(tmp_path))
    for key in ("a/1", "bad/2", "c/3"):
        store.write(key, b"1")
    scandir = os.scandir

    def failing(path):
        if str(path).endswith("/bad/"):
            raise OSError(number, os.strerror(number), path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    reported = {}
    assert sorted(entry.key for entry in store.walk(on_error=reported.__setitem__)) == ["a/1", "c/3"]
    assert {key: error.errno for key, error in reported.items()} == {"bad": number}
    for listing in (store.walk(), store.walk("bad", on_error=reported.__setitem__)):
        with pytest.raises(OSError, match=os.strerror(number)):
            list(listing)


def test_broken_links_are_reported_and_circles_end(tmp_path):
    store = open_store(str(tmp_path))
    store.write("a/1", b"1")
    for name, target in {"gone": "absent", "loop": "loop", "a/up": ".."}.items():
        (tmp_path / name).symlink_to(target)
    reported = {}
    assert list(store.walk(on_error=reported.__setitem__)) == list(store.walk()) == [store.stat("a/1")]
    assert sorted(reported) == ["gone", "loop"]


@pytest.mark.parametrize("count", [3, 300])
def test_no_file_built_in_place_is_left_unsynced(tmp_path, monkeypatch, count):
    """A few are synced one by one. Many are too, if the file system cannot be synced as a whole."""
    store, synced = open_store(str(tmp_path)), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(syncfs=lambda descriptor: -1))
    keys = [f"a/{number}" for number in range(count)]
    for key in keys:
        store.in_place(key).write_bytes(b"1")
    store.sync([*keys, "a/gone"])
    assert synced == {path.stat().st_ino for path in tmp_path.glob("a/*")}
