"""Sorted and compressed bus logs, which our own walk reads."""

import io
import struct
import subprocess
import sys
import zlib

import pytest
from asammdf import MDF

from buslake.can.frames import Recording, with_own_heap
from buslake.can.logs.formats import read_log
from buslake.can.logs.mdf import via_asammdf
from buslake.can.logs.mdf.via_asammdf import read_via_asammdf
from buslake.errors import BadInputError
from tests.can.builders import EXTENDED, SPEED_DBC, log, put
from tests.can.writers import FORMS, FRAMES, START_NS, File, Form, bus_log
from tests.support import sql


@pytest.fixture
def no_asammdf(monkeypatch):
    monkeypatch.delattr(via_asammdf, "read_via_asammdf")


def listed(recording):
    rows, heap = recording.frames
    return [
        (
            time,
            head >> 48,
            head >> 16 & 0xFFFFFFFF,
            bytes(heap[word : word + size] if size > 8 else word.to_bytes(8, "little", signed=True)[:size]),
        )
        for time, head, word in rows.tolist()
        for size in [head & 0xFFFF]
    ]


def by_asammdf(data, start_ns):
    return read_via_asammdf(data, Recording(start_ns=start_ns), "UTC")


def changed(data, kind, skip, layout, value, which=0):
    """Overwrite a field, `skip` bytes into a block of some kind."""
    data, at = bytearray(data), -1
    for _ in range(which + 1):
        at = data.index(b"##" + kind, at + 1)
    struct.pack_into(layout, data, at + skip, value(at) if callable(value) else value)
    return bytes(data)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_frames_that_were_written_and_that_asammdf_reads(form, no_asammdf):
    data = bus_log(FRAMES, form)
    recording = read_log(data, "UTC")
    assert listed(recording) == [
        (
            (START_NS + time + 500) // 1000,
            form.bus,
            form.identifier | identifier & EXTENDED if form.identifier else identifier,
            payload,
        )
        for time, identifier, payload in FRAMES
    ]
    assert listed(recording) == listed(by_asammdf(data, START_NS))
    notes = [table["Note"].to_pylist() for table in recording.tables.values()]
    assert (notes, recording.notices) == ([["x" * 100]] * bool(form.id_bytes), [])
    assert (recording.damage, recording.trusted_bytes) == ("", len(data))


@pytest.mark.parametrize("name", ["fd-lin/python-can.mf4", "fd-lin/new-layout.MF4", "transport/nmea.MF4"])
def test_real_logs_saved_by_asammdf_give_the_frames_that_it_reads(shared, tmp_path, name, no_asammdf):
    with MDF(io.BytesIO((shared / "can" / name).read_bytes()), process_bus_logging=False) as mdf:
        mdf.configure(write_fragment_size=50_000)
        data = mdf.save(tmp_path / "a.mf4", compression=2).read_bytes()
    ours = read_log(data, "UTC")
    assert len(ours.frames.rows)
    assert with_own_heap(*ours.frames).pack() == by_asammdf(data, ours.start_ns).frames.pack()


def test_a_run_over_compressed_bus_logs_never_imports_asammdf(folder, lake):
    put(folder, {"a.dbc": SPEED_DBC, "a.mf4": bus_log([(0, 256, b"\7\0")], FORMS["as CANoe"])})
    command = [sys.executable, "-X", "importtime", "-m", "buslake", "backlog", folder, lake]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert ("buslake.can.logs.mdf.walk" in imports, "asammdf" in imports) == (True, False)
    assert sql(lake, "select Kph from can.can2_speed") == [(7,)]


def test_records_beyond_the_count_are_not_frames_and_a_log_of_none_is_empty(no_asammdf):
    data = bus_log(FRAMES, FORMS["as CANoe"])
    for count in (0, 20):
        assert (
            listed(read_log(changed(data, b"CG", 80, "<Q", count), "UTC"))
            == listed(read_log(data, "UTC"))[:count]
        )


def test_a_form_that_our_walk_lacks_is_left_to_asammdf(shared, tmp_path):
    data = (shared / "can/fd-lin/python-can.mf4").read_bytes()
    with MDF(io.BytesIO(data), process_bus_logging=False) as mdf, mdf.convert("4.30") as newer:
        zstandard = newer.save(tmp_path / "a.mf4", compression=3).read_bytes()
    assert zstandard[zstandard.index(b"##DZ") + 26] > 1
    assert listed(read_log(zstandard, "UTC")) == listed(read_log(data, "UTC"))


def test_frames_whose_payloads_are_missing_are_counted_and_the_rest_is_kept(no_asammdf):
    whole = bus_log(FRAMES, Form("SD"))
    size = sum(4 + len(payload) for _, _, payload in FRAMES[:-2])
    recording = read_log(changed(whole, b"SD", 8, "<Q", 24 + size + 5), "UTC")
    assert listed(recording) == listed(read_log(whole, "UTC"))[:-2]
    assert "the payloads of 2 frames are missing" in recording.damage


def test_a_payload_too_long_for_any_frame_is_damage_and_not_a_cut():
    whole = log([(1, 256, b"a")], generation="B")
    recording = read_log(whole + b"\2\xff\xff\xff\x7f" + whole[-30:], "UTC")
    assert (len(recording.frames.rows), recording.lost_bytes) == (1, 35)


@pytest.mark.parametrize(
    ("kind", "skip", "layout", "value", "reason"),
    [
        (b"DL", 24, "<Q", lambda at: at, "links loop"),
        (b"DL", 32, "<Q", lambda at: at, "no DT block"),
        (b"DL", 32, "<Q", 0, "repeats or lacks a block"),
        (b"DL", 32, "<Q", 1 << 40, "the file is cut"),
        (b"HL", 24, "<Q", lambda at: at, "no valid DL block"),
        (b"DZ", 28, "<I", 0, "sizes are impossible"),
        (b"DZ", 32, "<Q", 1 << 62, "sizes are impossible"),
        (b"DZ", 40, "<Q", 1 << 62, "sizes are impossible"),
        (b"DZ", 32, "<Q", 999, "compressed data at byte .* is damaged"),
        (b"DZ", 32, "<Q", 1001, "compressed data at byte .* is damaged"),
        (b"DZ", 99, "<Q", 0, "compressed data at byte .* is damaged"),
        (b"CG", 80, "<Q", 1 << 62, f"has {len(FRAMES)} of its"),
    ],
)
def test_a_damaged_block_is_refused_by_name(kind, skip, layout, value, reason, no_asammdf):
    with pytest.raises(BadInputError, match=reason):
        read_log(changed(bus_log(FRAMES, FORMS["as CANoe"]), kind, skip, layout, value), "UTC")


@pytest.mark.parametrize(("gibibytes", "reason"), [(3, "limit of 2 GiB"), (9, "limit of 8 GiB")])
def test_a_block_that_would_unpack_past_a_limit_is_refused_unread(gibibytes, reason, no_asammdf):
    file = File(changed(bus_log(FRAMES, Form()), b"CG", 80, "<Q", 1 << 40))
    stored = zlib.compress(b"").ljust(gibibytes << 20, b"\0")
    bomb = file.block(b"DZ", [], struct.pack("<2sBxIQQ", b"DT", 0, 0, gibibytes << 30, len(stored)) + stored)
    with pytest.raises(BadInputError, match=reason):
        read_log(changed(file, b"DG", 40, "<Q", bomb), "UTC")


def test_a_channel_far_outside_its_record_does_not_reach_asammdf():
    """Its width makes the file one for asammdf, which would crash."""
    damaged = changed(bus_log(FRAMES, Form()), b"CN", 96, "<I", 1 << 31, which=5)
    with pytest.raises(BadInputError, match="outside its record"):
        read_log(damaged, "UTC")
