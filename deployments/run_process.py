"""The process of one flow run: `python -m buslake.deployments.run_process RUN_ID`."""

import runpy

from buslake.deployments.processes import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    runpy.run_module("prefect.engine", run_name="__main__")
