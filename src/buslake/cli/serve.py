"""`buslake serve`."""

import argparse
import gc
import sys
from contextlib import ExitStack
from pathlib import Path

from buslake import defaults
from buslake.cli.demo import FOLDER, keep_prefect_in, new_lake
from buslake.cli.job import Commands, prefect_api_is_configured


def register(commands: Commands) -> None:
    summary = "serve every flow, with its schedule and the Prefect UI"
    parser = commands.add_parser("serve", help=summary, description=f"Serve{summary[5:]}.")
    parser.set_defaults(command=_run)
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help=f"TOML settings; without one, the demo in {FOLDER}"
    )
    parser.add_argument(
        "--port",
        type=int,
        help=f"of the server that is started if no API is configured; default: {defaults.SERVE_PORT}",
    )


def _run(options: argparse.Namespace) -> int:
    from buslake import settings
    from buslake.deployments.catalog import ServeSettings, plan_deployments
    from buslake.deployments.processes import on_stop_signals, outlive_log_reader
    from buslake.deployments.server import local_server

    outlive_log_reader()
    on_stop_signals(lambda: sys.exit(0))  # until there are runs to end
    with ExitStack() as stack:
        if is_demo := options.config is None:
            from buslake.demo.served import served_demo

            keep_prefect_in(Path(FOLDER))
            options.config = str(stack.enter_context(served_demo(Path(FOLDER), new_lake(Path(FOLDER)))))
        serving = settings.load(ServeSettings, "serve", options.config, vars(options))
        offered = plan_deployments(options.config, serving)
        server = None
        if is_demo or not prefect_api_is_configured():
            server = stack.enter_context(local_server(serving.port))
        from buslake.deployments.serving import serve

        gc.set_threshold(700)  # the usual one again, since this command is not short
        serve(offered, serving, server)
    return 0
