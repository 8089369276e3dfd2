"""Compiled kernels are kept on disk, and are never stale or unusable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import buslake
from tests.can.builders import SPEED_DBC, put, speeds
from tests.support import cli, sql

FILES = {
    "constants.py": "STEP = 1\nOFFSET = 0\n",
    "parts.py": """
from buslake.kernels import inlined
from constants import STEP

def make(extra):
    @inlined
    def advance(number):
        return number + STEP * 1 + extra

    return advance

advance = make(0)
""",
    "main.py": """
import constants
from buslake.kernels import kernel
from parts import advance

@kernel
def answer(number):
    return advance(number) + constants.OFFSET

print(answer(10), "cached" if answer.stats.cache_hits else "compiled")
""",
}


def answer(folder):
    return subprocess.check_output([sys.executable, "-B", "main.py"], cwd=folder, text=True).strip()


def test_a_change_in_any_file_that_a_kernel_inlines_from_is_noticed(tmp_path):
    put(tmp_path, FILES)
    assert [answer(tmp_path), answer(tmp_path)] == ["11 compiled", "11 cached"]
    for name, old, new, expected in (
        ("parts.py", "STEP * 1", "STEP * 2", "12 compiled"),
        ("constants.py", "STEP = 1", "STEP = 2", "14 compiled"),
        ("constants.py", "OFFSET = 0", "OFFSET = 5", "19 compiled"),
        ("parts.py", "make(0)", "make(1)", "20 compiled"),
    ):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
        assert answer(tmp_path) == expected


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_mends_itself(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    answer(put(tmp_path, FILES))
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(b"")
    assert answer(tmp_path) == "11 compiled"
    answer(tmp_path)
    assert answer(tmp_path) == "11 cached"


def test_an_install_that_cannot_keep_its_kernels_still_decodes(tmp_path, monkeypatch):
    """Files stand where the cache's folders would be, which stops even root from writing there."""
    install = tmp_path / "site" / "buslake"
    shutil.copytree(Path(buslake.__file__).parent, install, ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(install.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    env = {"PYTHONPATH": str(install.parent), "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    where = [sys.executable, "-c", "import buslake; print(buslake.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, text=True).startswith(str(install))
    cli(
        "backlog",
        put(tmp_path / "logs", {"a.dbc": SPEED_DBC, "a.MF4": speeds([7])}),
        tmp_path / "lake",
        env=env,
    )
    assert sql(tmp_path / "lake", "select Kph from can.can1_speed") == [(7,)]


def test_a_backlog_whose_kernels_are_cached_loads_neither_the_compiler_nor_pandas(tmp_path):
    logs = put(tmp_path / "logs", {"a.dbc": SPEED_DBC, "a.MF4": speeds([7])})
    cli("backlog", logs, tmp_path / "first")
    imported = cli("backlog", logs, tmp_path / "second", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert {"numba", "numba.np.linalg", "pandas"} & set(imported) == {"numba"}
