"""The tasks of the trips flow."""

from buslake.jobs import trips
from buslake.jobs.summaries.base import counted
from buslake.tasks.runner import step_task

plan_trips = step_task(trips.plan_trips, lambda _: "aggregations.json is valid")
summarise_trips = step_task(trips.summarise_trips, lambda number: f"wrote {counted(number, 'trip')}")
