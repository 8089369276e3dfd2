"""Side-by-side timings. `python -m benchmarks` runs them all and prints each figure beside its target."""
