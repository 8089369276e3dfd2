"""`buslake map`, `compact`, `verify` and `status`."""

import argparse

from buslake import defaults
from buslake.cli.job import Commands, add_job, run_job

_COMMANDS = {
    "map": "rebuild buslake.duckdb, and take over files that the vendor's tool wrote",
    "compact": "merge small files, per table and day",
    "verify": "find missing, altered and stray files",
    "status": "show the lake's sources, tables, last runs and rejects",
}


def register(commands: Commands) -> None:
    for name, summary in _COMMANDS.items():
        parser = add_job(commands, name, summary, _run, has_flow=name in ("map", "compact"))
        parser.add_argument("lake", metavar="LAKE", nargs="?", help="folder or URL of the lake")
        if name == "compact":
            parser.add_argument("--workers", type=int, metavar="N", help=defaults.WORKERS_HELP)


def _run(options: argparse.Namespace) -> int:
    from buslake.jobs import upkeep
    from buslake.settings import LakeSettings, PoolSettings

    if options.section == "compact":
        return run_job(options, PoolSettings, upkeep.compact, "compact_lake")
    if options.section == "map":
        return run_job(options, LakeSettings, upkeep.map_lake, "rebuild_mapping")
    return run_job(
        options, LakeSettings, upkeep.verify if options.section == "verify" else upkeep.status, None
    )
