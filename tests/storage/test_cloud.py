"""Object stores, on MinIO and Azurite."""

import os

import pytest

from buslake.storage import open_store
from tests.can.builders import SPEED_DBC, decode, put, speeds
from tests.support import cli


@pytest.mark.parametrize("place", ["s3", "az"], indirect=True)
def test_a_long_listing_odd_names_and_wrong_keys_work_on_object_stores(place):
    store = open_store(f"{place}/many")
    keys = [f"{n:04d}" for n in range(1100)] + ["a b/é+#1%.MF4", "c[1]~.MF4"]
    store.each(lambda key: store.write(key, key.encode()), keys)
    listed = sorted(store.walk())
    assert [store.read(entry.key).decode() for entry in listed[-2:]] == keys[-2:]
    assert (len(listed), store.stat(listed[0].key)) == (len(keys), listed[0])
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong", "AZURE_STORAGE_ACCOUNT_KEY": "d3Jvbmc="}
    assert "check the credentials" in cli("status", f"{place}/many", env=wrong, status=2).stderr


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_aws_profiles_are_used_and_a_missing_one_or_bucket_is_named(place, tmp_path, monkeypatch):
    decode(put(tmp_path / "input", {"a.dbc": SPEED_DBC, "1.MF4": speeds([1])}), place)
    assert "no such bucket" in cli("status", "s3://absent/lake", status=2).stderr
    keys = "".join(
        f"{name.lower()} = {os.environ[name]}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    files = {
        "AWS_SHARED_CREDENTIALS_FILE": str(put(tmp_path, {"keys": f"[fleet]\n{keys}"}) / "keys"),
        "AWS_CONFIG_FILE": os.devnull,
    }
    assert "no AWS credentials" in cli("status", place, env=files | {"AWS_PROFILE": "other"}, status=2).stderr
    assert (
        "Kph\n1.0"
        in cli(
            "sql",
            place,
            "select Kph from can.can1_speed",
            "--format",
            "csv",
            env=files | {"AWS_PROFILE": "fleet"},
        ).stdout
    )
