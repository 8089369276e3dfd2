"""Object stores, on MinIO and Azurite."""

import errno
import io
import json
import os
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from azure.storage.blob import ContainerClient, generate_container_sas

from buslake.errors import SettingsError
from buslake.storage import cloud, open_store
from tests import servers
from tests.can.builders import SPEED_DBC, decode, put, speeds
from tests.support import cli

on_clouds = pytest.mark.parametrize("place", ["s3", "az"], indirect=True)
on_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)
on_azure = pytest.mark.parametrize("place", ["az"], indirect=True)


def container():
    account = {name: os.environ[f"AZURE_STORAGE_{name.upper()}"] for name in ("account_name", "account_key")}
    return ContainerClient(os.environ["AZURE_STORAGE_ENDPOINT"], servers.BUCKET, account)


def put_raw(place, key, data):
    """Store an object as another tool would, whatever its key."""
    name = f"{place.split('/', 3)[3]}/{key}"
    if place.startswith("s3"):
        boto3.client("s3").put_object(Bucket=servers.BUCKET, Key=name, Body=data)
    else:
        container().upload_blob(name, data)


def reopen(place):
    """A store whose client has read the environment anew."""
    cloud._client.cache_clear()
    return open_store(place)


@pytest.fixture
def behind_proxy(place, request, monkeypatch):
    """Opens the place through a proxy with a given `fault`."""
    with ExitStack() as stack:

        def open_with(fault):
            port = stack.enter_context(servers.proxy(request.getfixturevalue(place[:2]), fault=fault))
            for name, value in servers.credentials(port).items():
                monkeypatch.setenv(name, value)
            return reopen(place)

        yield open_with


@on_clouds
def test_a_long_listing_odd_names_and_wrong_keys_work_on_object_stores(place):
    store = open_store(f"{place}/many")
    keys = [f"{n:04d}" for n in range(1100)] + ["a b/é+#1%.MF4", "c[1]~.MF4"]
    store.each(lambda key: store.write(key, key.encode()), keys)
    listed = sorted(store.walk())
    assert [store.read(entry.key).decode() for entry in listed[-2:]] == keys[-2:]
    assert (len(listed), store.stat(listed[0].key)) == (len(keys), listed[0])
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong", "AZURE_STORAGE_ACCOUNT_KEY": "d3Jvbmc="}
    assert "check the credentials" in cli("status", f"{place}/many", env=wrong, status=2).stderr


@on_s3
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
    assert "no AWS credentials" in cli("status", place, env=files, status=2).stderr
    assert "(other)" in cli("status", place, env=files | {"AWS_PROFILE": "other"}, status=2).stderr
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


@on_s3
@pytest.mark.parametrize("keys_in_profile", [True, False])
def test_a_profile_gives_endpoint_and_region_unless_the_environment_does(
    place, keys_in_profile, tmp_path, monkeypatch
):
    open_store(place).write("a", b"1")
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    requests = []
    with servers.proxy(int(endpoint.rpartition(":")[2]), fault=requests.append) as port:
        profile = f"[profile fleet]\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:{port}\n"
        if keys_in_profile:
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
                profile += f"{name.lower()} = {os.environ[name]}\n"
                monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(put(tmp_path, {"config": profile}) / "config"))
        monkeypatch.setenv("AWS_PROFILE", "fleet")
        store = reopen(place)
        assert (store.read("a"), store._client.config["region"], requests) == (b"1", "us-east-1", [])
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.delenv("AWS_REGION")
        monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
        store = reopen(place)
        # Checked before any request, which would otherwise go to AWS.
        assert store._client.config["endpoint"] == f"http://127.0.0.1:{port}"
        assert (store.read("a"), store._client.config["region"], len(requests)) == (b"1", "eu-north-1", 1)


@on_clouds
@pytest.mark.parametrize("name", ["BMS_InternalErrors", "SlowDown", "403 Forbidden <Code>NoSuchBucket<"])
def test_a_key_that_reads_like_an_error_is_a_key_like_any_other(place, name):
    store = open_store(place)
    large = os.urandom(11 << 20)
    (draft := store.scratch()).write_bytes(large)
    store.upload(draft, f"{name}/a")
    store.move(f"{name}/a", f"{name}/b")
    assert store.create(f"{name}/c", b"1")
    assert not store.create(f"{name}/c", b"2")
    store.delete(f"{name}/c")
    assert [store.read(entry.key) == large for entry in store.walk(name)] == [True]
    with pytest.raises(FileNotFoundError):
        store.read(f"{name}/a")


@on_clouds
def test_a_read_only_user_can_read_and_is_refused_every_change(place, monkeypatch):
    open_store(place).write("a", b"1")
    if place.startswith("s3"):
        bucket = f"arn:aws:s3:::{servers.BUCKET}"
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        rule["Resource"] = [bucket, f"{bucket}/{place.rpartition('/')[2]}/a"]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        boto3.client("s3").put_bucket_policy(Bucket=servers.BUCKET, Policy=policy)
        open_store(place).write("private", b"2")
        monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    else:
        token = generate_container_sas(
            os.environ["AZURE_STORAGE_ACCOUNT_NAME"],
            servers.BUCKET,
            os.environ["AZURE_STORAGE_ACCOUNT_KEY"],
            permission="rl",
            expiry=datetime.now(UTC) + timedelta(hours=1),
        )
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
        monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", token)
    store = reopen(place)
    for change, *arguments in (
        (store.write, "b", b""),
        (store.create, "b", b""),
        (store.move, "a", "b"),
        (store.delete, "a"),
    ):
        with pytest.raises(SettingsError, match="access was refused"):
            change(*arguments)
    assert store.read(min(store.walk()).key) == b"1"
    if place.startswith("s3"):
        for read in (store.read, store.stat):
            with pytest.raises(PermissionError, match="AccessDenied"):
                read("private")


@on_clouds
def test_wrong_credentials_and_a_missing_bucket_are_settings_errors_in_a_read_too(place, monkeypatch):
    with pytest.raises(SettingsError, match="no such bucket"):
        open_store(f"{place[:2]}://absent").read("a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
    store = open_store(place)
    for read in (store.read, store.stat):
        with pytest.raises(SettingsError, match="check the credentials"):
            read("a")


@pytest.mark.parametrize(
    ("place", "status", "code"),
    [("s3", 403, "InvalidObjectState"), ("az", 409, "BlobArchived"), ("s3", 403, "AccessDenied")],
    indirect=["place"],
)
def test_an_archived_or_denied_object_fails_alone_and_leaves_no_open_file(
    behind_proxy, status, code, monkeypatch
):
    store = behind_proxy(lambda request: servers.reply(status, code) if "/cold " in request else None)
    copy = io.BytesIO()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: copy)
    for read in (store.read, store.open, lambda key: store.read_range(key, 0, 1)):
        with pytest.raises(PermissionError, match=code) as raised:
            read("cold")
        assert raised.value.errno == errno.EACCES
    assert copy.closed


@on_clouds
@pytest.mark.parametrize("older", [None, b"", b"old"])
def test_a_move_keeps_its_source_if_the_copy_is_accepted_but_never_arrives(
    place, behind_proxy, older, monkeypatch
):
    monkeypatch.setattr(cloud, "COPY_WAITS_S", (0,))
    open_store(place).write("a", b"new")
    answers = [servers.reply(200, "AccessDenied") if place.startswith("s3") else servers.reply(202)]
    if older is not None:
        open_store(place).write("b", older)
        if place.startswith("az"):
            answers.append(None)  # the server itself says that the target exists
    store = behind_proxy(lambda request: answers.pop() if request.startswith("PUT") and answers else None)
    with pytest.raises(OSError, match="did not arrive"):
        store.move("a", "b")
    store.move("a", "b")
    assert [(entry.key, store.read(entry.key)) for entry in store.walk()] == [("b", b"new")]


@on_azure
def test_a_move_waits_for_a_pending_copy(place, behind_proxy):
    direct = open_store(place)
    direct.write("a", b"new")
    states = [b"new", b"", b""]

    def slow_copy(request):
        if request.startswith("HEAD") and "/b " in request and states:
            assert direct.read("a")
            direct.write("b", states.pop())
        return servers.reply(202) if request.startswith("PUT") else None

    behind_proxy(slow_copy).move("a", "b")
    assert [(entry.key, entry.size) for entry in direct.walk()] == [("b", 3)]


@on_clouds
def test_moving_an_upload_takes_three_requests_and_a_footer_one(behind_proxy):
    requests = []
    store = behind_proxy(requests.append)
    pq.write_table(pa.table({"n": range(100_000)}), draft := store.scratch())
    store.upload(draft, "a")
    requests.clear()
    store.move("a", "b")
    assert len(requests) == 3
    entry = store.stat("b")
    requests.clear()
    with store.open_ranged(entry) as file:
        assert (pq.read_metadata(file).num_rows, len(requests)) == (100_000, 1)


@on_clouds
def test_an_odd_key_is_reported_and_hides_no_other(place):
    store = open_store(f"{place}/in put")
    keys = [f"{n:04d}" for n in range(1010)] + ["a/1", "z +%41é"]
    store.each(lambda key: store.write(key, b"1"), keys)
    store.write("empty", b"")
    expected = sorted(store.walk())
    # MinIO refuses an empty part.
    odd = ["Icon\r", "a/Icon\r"] + (["a//b"] if place.startswith("az") else [])
    for key in odd:
        put_raw(store.root, key, b"1")
    put_raw(store.root, "folder/", b"")
    reported = []
    assert sorted(store.walk(on_error=lambda key, _: reported.append(key))) == expected
    assert sorted(reported) == sorted(odd)
    assert [entry.key for entry in store.walk("a")] == ["a/1"]
    assert sorted(store.walk(after="a/1")) == expected[-2:]


@on_clouds
def test_folder_placeholders_are_no_files_but_empty_files_are(place):
    for key, data in {"": b"", "a/": b"", "a/1": b"1", "b.MF4/": b"", "c.MF4": b""}.items():
        put_raw(place, key, data)
    store = open_store(place)
    assert sorted(store.walk()) == [store.stat("a/1"), store.stat("c.MF4")]
    assert list(store.walk("b.MF4")) == []


@on_clouds
@pytest.mark.parametrize("name", ["a#b", "a%20b", "a?b=1", "a b+é", "a*[1]", "100%"])
def test_a_prefix_is_taken_literally(place, name):
    store = open_store(f"{place}/{name}")
    store.write("a", b"1")
    store.move("a", "b")
    assert [entry.key for entry in store.walk()] == ["b"]
    assert [entry.key for entry in open_store(place).walk()] == [f"{name}/b"]


@pytest.mark.parametrize(
    "location", ["s3://b/a//c", "s3://b/a/../c", "s3://b/a\n", "s3://b#c/a", "s3://", "az://b/a\\c"]
)
def test_a_url_that_cannot_be_addressed_is_refused(location):
    with pytest.raises(SettingsError):
        open_store(location)


@on_s3
def test_a_delete_gets_a_second_try(behind_proxy):
    answers = [servers.reply(400, "RequestTimeout")]
    store = behind_proxy(lambda request: answers.pop() if request.startswith("DELETE") and answers else None)
    store.write("a", b"1")
    store.delete("a")
    assert (answers, list(store.walk())) == ([], [])


@on_azure
def test_an_odd_key_is_named_where_no_other_listing_can_pass_it(place, monkeypatch):
    put_raw(place, "a//b", b"1")
    store = open_store(place)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")  # the store has its key; the other listing finds none
    with pytest.raises(SettingsError, match=r"a//b.*rename or delete"):
        list(store.walk())
