from prefect import flow

from buslake.can.settings import TripSettings
from buslake.jobs import trips
from buslake.tasks.backlog import TRIP_TASKS
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(name="trip-summaries", flow_run_name="trips of {settings.input}")
def trip_summaries(settings: TripSettings) -> trips.TripSummary:
    """Summarise the trips of the days that aggregations.json asks for, and correct those that late logs changed."""
    return report("trips-summary", trips.run(settings, FlowRunner(*TRIP_TASKS, dask=settings.dask)))
