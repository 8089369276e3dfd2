"""ASAM MDF logs."""
