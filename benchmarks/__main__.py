"""Runs the suites. Each is a module `bench_<name>` whose `run(folder)` yields results."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
missed = 0
for suite in parser.parse_args().suites or SUITES:
    with tempfile.TemporaryDirectory(prefix="buslake-bench-") as folder:
        for result in importlib.import_module(f"benchmarks.bench_{suite}").run(Path(folder)):
            print(result, flush=True)
            missed += result.missed
sys.exit(1 if missed else 0)
