"""The process of one flow run."""

import os
import runpy

import prefect.engine
import prefect.flow_engine  # which the engine would import later, and more slowly


def main(run_id: str) -> None:
    """Prefect's engine finds the id in `sys.argv`, and the rest of Prefect in the environment."""
    os.environ["PREFECT__FLOW_RUN_ID"] = run_id
    runpy.run_path(prefect.engine.__file__, run_name="__main__")
