"""One bad trial file costs only itself."""

import builtins

import pytest

from buslake import retries
from tests.mqtt.samples import ingest, message, numbered, write
from tests.support import sql


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), ZeroDivisionError("unforeseen")])
def test_any_error_on_one_file_is_reported_under_its_name(tmp_path, lake, monkeypatch, error):
    paths = [numbered(tmp_path / "trials" / f"{n}.metadata", n + 1) for n in range(4)]
    real_open = open

    def failing(path, *arguments, **options):
        if str(path) == str(paths[2]):
            raise error
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(retries, "RETRY_DELAYS_S", (0,))
        patch.setattr(builtins, "open", failing)
        summary = ingest(lake, tmp_path / "trials")
    (failure,) = summary.failures
    assert (failure.startswith(f"{paths[2]}: "), summary.messages, summary.unfinished) == (True, 7, 1)
    assert ingest(lake, tmp_path / "trials").messages == 3


def test_a_trial_of_millions_of_bad_lines_is_refused_whole(tmp_path, lake):
    numbered(tmp_path / "trials" / "a.metadata", 2)
    write(tmp_path / "trials" / "b.metadata", message(), b"x\n" * 5_000_000)
    summary = ingest(lake, tmp_path / "trials")
    assert (summary.loaded, summary.rejected_files, summary.rejected_lines) == (1, 1, 0)
    assert sql(lake, "select reason, (select count(*) from mqtt.messages) from meta.rejects") == [
        ("it has more bad lines than the limit of 100,000", 2)
    ]
