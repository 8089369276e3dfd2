"""The flow that summarises trips."""

from buslake.can.settings import TripSettings
from buslake.jobs import trips
from buslake.jobs.summaries.trips import TripSummary
from buslake.tasks import trips as tasks
from buslake.tasks.job_flow import job_flow
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import FlowRunner


@job_flow("trip-summaries", run_name="trips of {settings.input}", artifact="trips-summary")
def trip_summaries(settings: TripSettings) -> TripSummary:
    """Summarise the trips of the days that aggregations.json asks for, and correct those that late logs changed."""
    runner = FlowRunner(
        tasks.plan_trips,  # check aggregations.json against the lake
        tasks.summarise_trips,  # per device: compute the days that changed
        refresh_mapping,  # bring buslake.duckdb up to date
        dask=settings.dask,
    )
    return trips.run(settings, runner)
