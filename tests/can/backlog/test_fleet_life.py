"""A fleet's life, played at random. Each frame has a serial number, and each unit its own band of values."""

import os
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from buslake.errors import SettingsError
from buslake.jobs.runner import Runner
from buslake.jobs.upkeep import compact
from buslake.jobs.upkeep import map as mapping
from buslake.jobs.upkeep.settings import CompactSettings, LakeSettings
from tests.can.builders import DEVICE, at, decode, log, put, tables_by_listing, tables_by_sql

BANDS = {"rpm": 0, "rad/s": 1000}
IDENTIFIERS = (256, 512)


class Fleet:
    def __init__(self, folder, lake, seed):
        self.folder, self.lake, self.dice = folder, lake, random.Random(seed)
        self.logs = {}
        self.sessions = 0
        self.dbcs = {"can1-a.dbc": {"identifier": 256, "unit": "rpm", "factor": 1, "typo": None}}
        self.arrive()

    def frames(self, session, count):
        return [(n, IDENTIFIERS[n % 2], bytes([n, session, 1])) for n in range(count)]

    def write_log(self, session, count=4, shift=0):
        self.logs[session] = (count, shift)
        content = log(self.frames(session, count), session=session, start=at(600 * session + shift))
        put(self.folder, {f"{DEVICE}/{session:08d}/00000001.MF4": content})

    def write_dbcs(self):
        for path in self.folder.glob("*.dbc"):
            path.unlink()
        for name, dbc in self.dbcs.items():
            signals = [
                ' SG_ Serial : 0|16@1+ (1,0) [0|0] "" X\n',
                f' SG_ Speed : 16|8@1+ ({dbc["factor"]},{BANDS[dbc["unit"]]}) [0|0] "{dbc["unit"]}" X\n',
            ]
            text = f"BO_ {dbc['identifier']} Engine: 8 X\n" + "".join(self.dice.sample(signals, 2))
            put(self.folder, {name: "BO_ 1 Other: 8 X\n" + text.replace(*dbc["typo"] or ("", ""))})

    def any_dbc(self):
        return self.dbcs[self.dice.choice(sorted(self.dbcs))]

    def new_file(self):
        return f"{self.dice.choice(['can1', 'can1', 'old'])}-{self.dice.randrange(10**6)}.dbc"

    def arrive(self):
        self.sessions += 1
        self.write_log(self.sessions)

    def grow(self):
        count, shift = self.logs[session := self.dice.choice(sorted(self.logs))]
        self.write_log(session, count + 2, shift)

    def mend_clock(self):
        count, shift = self.logs[session := self.dice.choice(sorted(self.logs))]
        self.write_log(session, count, shift + 86_400)

    def archive(self):
        if len(self.logs) > 1:
            del self.logs[session := self.dice.choice(sorted(self.logs))]
            (self.folder / DEVICE / f"{session:08d}" / "00000001.MF4").unlink()

    def fix(self):
        self.any_dbc().update(factor=self.dice.randint(1, 9), typo=None)

    def change_unit(self):
        self.any_dbc()["unit"] = self.dice.choice(sorted(BANDS))

    def mistype(self):
        self.any_dbc()["typo"] = self.dice.choice([("16|8@1+", "16|8"), ("Engine:", "Engine")])

    def rename(self):
        self.dbcs[self.new_file()] = self.dbcs.pop(self.dice.choice(sorted(self.dbcs)))

    def double(self):
        self.dbcs[self.new_file()] = dict(self.any_dbc())

    def add(self):
        self.dbcs[self.new_file()] = self.any_dbc() | {"identifier": self.dice.choice(IDENTIFIERS)}

    def remove(self):
        if len(self.dbcs) > 1:
            del self.dbcs[self.dice.choice(sorted(self.dbcs))]

    def compact(self):
        compact.run(CompactSettings(lake=self.lake), Runner())

    def take_over(self):
        """The vendor's tool has decoded a log that may or may not reach us."""
        self.sessions += 1
        own = [frame for frame in self.frames(self.sessions, 4) if frame[1] == 256]
        times = pa.array([at(600 * self.sessions + frame[0]) for frame in own], pa.timestamp("us"))
        serials = [float(int.from_bytes(frame[2][:2], "little")) for frame in own]
        path = (
            self.lake / DEVICE / "CAN1_Engine" / f"{at(0):%Y/%m/%d}" / f"{self.sessions:08d}_00000001.parquet"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"t": times, "Serial": serials, "Speed": [1.0] * len(own)}), path)
        mapping.run(LakeSettings(lake=self.lake), Runner())
        if self.dice.random() < 0.7:
            self.write_log(self.sessions)


STEPS = ["arrive", "grow", "mend_clock", "archive", "fix", "change_unit", "mistype"]
STEPS += ["rename", "double", "add", "remove", "compact", "take_over"]


@pytest.mark.parametrize("seed", range(2 * int(os.environ.get("BUSLAKE_FUZZ", 1))))
def test_no_table_changes_its_name_or_unit_and_no_row_goes_without_a_successor(folder, lake, seed):
    fleet = Fleet(folder, lake, seed)
    with_speed, in_first_table, bands, history = set(), set(), {}, []
    for step in ["fix", *fleet.dice.sample(STEPS * 2, 20)]:
        history.append(step)
        getattr(fleet, step)()
        fleet.write_dbcs()
        try:
            counts = decode(folder, lake, workers=1).counts
        except SettingsError as error:  # two DBCs disagree, and the user removes one that it names
            fleet.dbcs.pop(max(name for name in fleet.dbcs if name in str(error)))
            continue
        assert counts["frames"] == counts["decoded"] + counts["unknown"] + counts["ignored"]
        tables = {
            name: list(map(dict, rows)) for name, rows in tables_by_listing(lake).items() if "engine" in name
        }
        for name, rows in tables.items():
            assert max(Counter(row["Serial"] for row in rows).values()) == 1, history
            found = {row["Speed"] // 1000 for row in rows if "Speed" in row}
            assert len(bands.setdefault(name, found) | found) <= 1, history
        now = {row["Serial"] for rows in tables.values() for row in rows if "Speed" in row}
        first = {row["Serial"] for row in tables[f"tbl_{DEVICE.lower()}_can1_engine"]}
        assert (with_speed - now, in_first_table - first) == (set(), set()), history
        with_speed, in_first_table = now, first
        bands = {name: band for name, band in bands.items() if name in tables and band}
    assert tables_by_sql(lake) == tables_by_listing(lake)
