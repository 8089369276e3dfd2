"""The manual's commands and queries run, and its recipes answer as jq does."""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
from datetime import datetime

import pytest

from buslake.demo.trial import write_trial
from buslake.mqtt.columns import MESSAGE_COLUMNS, TRIAL_COLUMNS
from buslake.mqtt.settings import IngestSettings, ReplaySettings
from tests.mqtt.samples import ingest
from tests.support import ROOT, cli, need, sql

MANUAL, MOVING = ((ROOT / "docs" / name).read_text() for name in ("mqtt.md", "from-elkless.md"))


@pytest.fixture
def trial(tmp_path):
    return write_trial(tmp_path / "trials", 400)


def test_the_commands_and_queries_work(tmp_path, trial, port):
    commands = "".join(re.findall(r"```sh\n(.*?)```", MANUAL + MOVING, re.DOTALL)).splitlines()
    for command in commands:
        cli(*shlex.split(command.replace("1883", str(port)))[1:], cwd=tmp_path)
    assert b"observations/state" in (tmp_path / "out.metadata").read_bytes()
    queries = re.search(r"```sql\n(.*?);\n```", MANUAL, re.DOTALL)[1].split(";")
    assert [bool(sql(tmp_path / "lake", query)) for query in queries] == [True] * 3


def test_each_recipe_answers_as_jq_does(tmp_path, trial, lake):
    need(shutil.which("jq"), "needs jq")
    ingest(lake, trial)
    theirs, ours = [], []
    for pipeline, command in re.findall(r"^\| `(jq .*)` \| `buslake (.*)` \|$", MANUAL, re.MULTILINE):
        script = "(" + pipeline.replace("\\|", "|") + ") | jq --slurp ."
        theirs.append(json.loads(subprocess.check_output(script, shell=True, input=trial.read_bytes())))
        text = cli(*shlex.split(command), cwd=tmp_path).stdout
        ours.append(
            [x for (x,) in csv.reader(io.StringIO(text))][1:] if "csv" in command else text.splitlines()
        )
    assert [len(answer) for answer in theirs] == [2, 2, 2, 1]
    times = [datetime.fromisoformat(text.rstrip("Z")) for text in theirs.pop(1)]
    assert list(map(datetime.fromisoformat, ours.pop(1))) == times
    assert [list(map(json.loads, answer)) for answer in ours] == theirs


def test_every_setting_and_column_is_described():
    names = [*IngestSettings.model_fields, *ReplaySettings.model_fields, *MESSAGE_COLUMNS, *TRIAL_COLUMNS]
    assert [name for name in names if f"`{name}`" not in MANUAL] == []
