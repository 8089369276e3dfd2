"""The start of every process that `serve` makes: `python -m buslake.deployments.child MODULE ARGUMENT`."""

import gc
import sys
from importlib import import_module

from buslake.deployments.processes import exit_with_parent, outlive_log_reader

if __name__ == "__main__":
    exit_with_parent()
    outlive_log_reader()
    gc.disable()  # its passes would take over a third of the time that importing Prefect does
    module = import_module(sys.argv.pop(1))
    gc.freeze()
    gc.enable()
    module.main(sys.argv[1])
