"""Prefect tasks: a name, a retry rule and a log line around each step of a job."""
