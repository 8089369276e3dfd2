"""Each job, written once: its steps and their order. A runner decides how the steps are run."""
