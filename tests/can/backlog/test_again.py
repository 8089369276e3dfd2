"""Reading logs again, and keeping one bad log from costing the others."""

import builtins
import os

import pytest

from buslake import retries
from buslake.can import records
from buslake.can.backlog import batch, planning
from buslake.storage import open_store
from tests import servers
from tests.can.builders import SPEED_DBC, decode, log, put, speeds
from tests.can.rules import event
from tests.support import cli, sql

KPH = "select Kph from can.can1_speed order by 1"
FIVE = {"a.dbc": SPEED_DBC} | {f"s{n // 3}/{n}.MF4": speeds([n], split=n) for n in range(5)}


def test_redo_decodes_unchanged_logs_once_and_a_prefix_narrows_it(folder, lake):
    decode(put(folder, FIVE | {"s1/z-copy.MF4": speeds([0], split=0)}), lake)
    assert "Decoded 3 of 6 logs" in cli("backlog", folder, lake, "--redo", "S0/").stdout
    assert "Decoded 5 of 6 logs" in cli("backlog", folder, lake, "--redo").stdout
    assert "starts with 'typo'" in cli("backlog", folder, lake, "--redo", "typo", status=2).stderr
    assert sql(lake, KPH) == [(n,) for n in range(5)]
    assert sql(lake, "select path from meta.sources where status = 'duplicate'") == [
        (f"{folder}/s1/z-copy.MF4",)
    ]


def test_a_newer_decoder_decodes_every_log_again_and_derives_from_its_rows(folder, lake, monkeypatch):
    rule = event(
        messages_filtered_list=[["CAN1_Speed"]], trigger_signals=["Kph"], lower_threshold=0, upper_threshold=3
    )
    decode(put(folder, FIVE | {"events.json": {"events": [rule]}}), lake)
    for module in (batch, planning):
        monkeypatch.setattr(module, "DECODER_VERSION", records.DECODER_VERSION + 1)
    summary = decode(folder, lake)
    assert (summary.logs_decoded, summary.derived, decode(folder, lake).logs_decoded) == (5, {"event": 1}, 0)


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), ZeroDivisionError("unforeseen")])
def test_any_error_on_one_log_costs_only_that_log_and_is_reported_under_its_name(
    folder, lake, monkeypatch, error
):
    put(folder, FIVE)
    real_open = open

    def failing(path, *arguments, **options):
        if str(path).endswith("3.MF4"):
            raise error
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(retries, "RETRY_DELAYS_S", (0, 0))
        patch.setattr(builtins, "open", failing)
        summary = decode(folder, lake)
    (failure,) = summary.failures
    assert (failure.startswith("s1/3.MF4: "), str(error) in failure, summary.logs_decoded) == (True, True, 4)
    assert sql(lake, KPH) == [(0,), (1,), (2,), (4,)]
    assert (decode(folder, lake).logs_decoded, len(sql(lake, KPH))) == (1, 5)


def test_a_folder_that_cannot_be_listed_is_reported_and_the_rest_decoded(folder, lake, monkeypatch):
    put(folder, FIVE)
    scandir = os.scandir

    def failing(path):
        if str(path).rstrip("/").endswith("s0"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    summary = decode(folder, lake)
    assert (summary.logs_decoded, summary.failures) == (2, ["'s0': could not be listed: Permission denied"])


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_log_in_glacier_and_an_odd_key_cost_only_themselves(place, s3):
    import boto3

    folder = put(f"{place}/input", FIVE | {"a.dbc": SPEED_DBC.replace("Speed", "BMS_InternalErrors")})
    prefix = open_store(folder).root.partition(f"{servers.BUCKET}/")[2]
    boto3.client("s3").put_object(Bucket=servers.BUCKET, Key=f"{prefix}/Icon\r", Body=b"")

    def archived(line):
        return (
            servers.reply(403, "InvalidObjectState") if line.startswith("GET") and "3.MF4" in line else None
        )

    with servers.proxy(s3, fault=archived) as port:
        output = cli("backlog", folder, f"{place}/lake", env=servers.credentials(port), status=1).stdout
    assert "Decoded 4 of 5 logs" in output
    assert "s1/3.MF4: could not be read: " in output
    assert "archive" in output
    cli("backlog", folder, f"{place}/lake")
    cli("compact", f"{place}/lake")
    assert sql(f"{place}/lake", "select count(*) from can.can1_bms_internalerrors") == [(5,)]


def test_a_log_whose_times_span_decades_is_refused_but_one_jump_is_not(folder, lake):
    years = log([(day * 86400, 256, [1, 0]) for day in range(0, 3000, 3)])
    jump = log([(0, 256, [2, 0]), (3000 * 86400, 256, [3, 0])], split=2)
    summary = decode(put(folder, {"a.dbc": SPEED_DBC, "years.MF4": years, "jump.MF4": jump}), lake)
    assert summary.rejects[0].startswith("years.MF4: its times fall on 1,000 days")
    assert sql(lake, KPH) == [(2,), (3,)]
