"""The steps of a run over a folder of logs."""
