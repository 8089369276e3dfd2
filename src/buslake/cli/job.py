"""What the commands that run a job share: their flags, their settings, and flow or no flow."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from buslake.jobs.summaries.base import printable as printable

if TYPE_CHECKING:
    from buslake.jobs.runner import Progress, Runner
    from buslake.jobs.summaries.base import Summary
    from buslake.settings import Settings

    S = TypeVar("S", bound=Settings)

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_job(
    commands: Commands,
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int],
    has_flow: bool = True,
) -> argparse.ArgumentParser:
    """Add a command with the flags that every job has.

    Give further arguments the names of settings fields and None as their default, so that only
    those that the user typed override the settings file.
    """
    parser = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
    parser.set_defaults(command=run, section=name)
    shared = parser.add_argument_group("options of every job")
    shared.add_argument("--config", metavar="FILE", help="TOML settings file; flags override it")
    shared.add_argument("--json", action="store_true", help="print the summary as JSON")
    if has_flow:
        shared.add_argument(
            "--prefect", action="store_true", help="run the Prefect flow even with no API configured"
        )
    return parser


def run_job(
    options: argparse.Namespace, model: type[S], job: Callable[[S, Runner], Summary], flow: str | None
) -> int:
    """Run a job, print its summary and return the exit status."""
    summary = job_summary(options, model, job, flow)
    show_summary(options, summary)
    return int(summary.failed)


def job_summary(
    options: argparse.Namespace, model: type[S], job: Callable[[S, Runner], Summary], flow: str | None
) -> Summary:
    """Run a job, through its flow if Prefect is in use."""
    from buslake import settings as config
    from buslake.jobs.runner import Runner

    settings = config.load(model, options.section, options.config, vars(options))
    if flow and (options.prefect or getattr(settings, "dask", None) or prefect_api_is_configured()):
        if not os.environ.get("PREFECT_API_URL"):
            os.environ.pop("PREFECT_API_URL", None)  # Prefect takes an empty address for an address
        from buslake import flows
        from buslake.tasks.job_flow import summary_of

        return summary_of(getattr(flows, flow), settings)
    with _progress_bar() as show:
        return job(settings, Runner(show))


def show_summary(options: argparse.Namespace, summary: Summary) -> None:
    import msgspec

    print(msgspec.json.encode(summary).decode() if options.json else printable("\n".join(summary.lines())))


def prefect_api_is_configured() -> bool:
    """Importing Prefect takes over a second, so ask it only if one of its files mentions an API."""
    if "PREFECT_API_URL" in os.environ:
        return bool(os.environ["PREFECT_API_URL"])
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml"))
    files = [
        path
        for path in (profiles, Path(".env"), Path("prefect.toml"), Path("pyproject.toml"))
        if path.is_file()
    ]
    if not any(
        hint in path.read_bytes() for path in files for hint in (b"PREFECT_API_URL", b"api]", b"api.url")
    ):
        return False
    # Prefect fixes its settings when it is imported, and `serve` may yet have to change them.
    ask = "import prefect.settings as s; print(s.get_current_settings().api.url or '', end='')"
    return bool(subprocess.run([sys.executable, "-P", "-c", ask], stdout=subprocess.PIPE, check=False).stdout)


@contextmanager
def _progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    text = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn(), text)
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda done, total, words: bar.update(
            task, completed=done, total=total, description=printable(words)
        )
