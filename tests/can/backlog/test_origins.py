"""`with_log` tells which log each row came from."""

import pytest

import buslake
from buslake import query as queries
from buslake.errors import BuslakeError
from tests.can.builders import DEVICE, SPEED_DBC, at, decode, log, put
from tests.can.vendor.files import decoder_file
from tests.lake.upkeep.jobs import compact
from tests.support import sql


def test_each_row_names_its_log_although_clocks_overlap_and_files_were_compacted(tmp_path):
    lake, folder = tmp_path / "lake", put(tmp_path / "logs", {"a.dbc": SPEED_DBC})
    decoder_file(lake, f"{DEVICE}/CAN1_Speed/2024/05/01/00000009_00000001.parquet", [at(1)], Kph=[90.0])
    for sessions in ([1, 2], [3]):
        logs = {
            f"{s}.MF4": log([(n, 256, bytes([10 * s + n, 0])) for n in (1, 2)], session=s) for s in sessions
        }
        decode(put(folder, logs), lake)
    compact(lake)
    expected = [(10 * s + n, str(folder / f"{s}.MF4"), None) for s in (1, 2, 3) for n in (1, 2)]
    expected.append((90, None, "00000009_00000001.parquet"))
    query = "select Kph, log_path, vendor_file from with_log('{}') where Kph > 11 order by Kph"
    assert sql(lake, query.format("can.can1_speed")) == expected[1:]
    with buslake.connect(lake) as connection:
        assert connection.sql(query.format(f"tbl_{DEVICE}_CAN1_Speed")).fetchall() == expected[1:]
        names = connection.sql("from with_log('can1_speed')").columns
    assert names == ["t", "Kph", "device", "date_created", "log_path", "vendor_file"]
    with pytest.raises(BuslakeError, match="can1_sped is not a table of CAN signals"):
        queries.run(
            str(lake), "from with_log('can1_sped')", lambda c: c.sql("from with_log('can1_sped')").fetchall()
        )
