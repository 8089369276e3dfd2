"""The trips job: plan, summarise each device, refresh the mapping."""

from typing import NamedTuple

from buslake.can.backlog.derive import device_transaction
from buslake.can.days import day_folder
from buslake.can.derived.trips import compute_trips, period
from buslake.can.inputs.devices import DeviceFolders
from buslake.can.inputs.folder import InputFolder
from buslake.can.inputs.name_check import check_names
from buslake.can.inputs.rules import TRIPS_FILE, Rules, Trips
from buslake.can.settings import TripSettings
from buslake.errors import SettingsError
from buslake.jobs.mapping import end_with_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.trips import TripSummary
from buslake.lake.lake import Lake


def run(settings: TripSettings, runner: Runner) -> TripSummary:
    lake = Lake.existing(settings.lake)
    rules, notices = runner.call(plan_trips, settings, lake)
    devices = sorted({device for cluster in rules.device_clusters for device in cluster.devices})
    first, last = (day_folder(day).replace("/", "-") for day in period(rules))
    summary = TripSummary(first, last, len(devices), notices=notices)
    runner.so_far = lambda: summary
    units = [DeviceTrips(lake, rules, device) for device in devices]
    results = runner.map(summarise_trips, units, settings.pool_size, summary.failures)
    for done, (work, written) in enumerate(results, 1):
        summary.trips += written or 0
        runner.progress(done, len(devices), work.device)
    end_with_mapping(lake, runner, summary.failures)
    return summary


class DeviceTrips(NamedTuple):
    lake: Lake
    rules: Trips
    device: str

    def __str__(self) -> str:
        return f"device {self.device}"


def plan_trips(settings: TripSettings, lake: Lake) -> tuple[Trips, list[str]]:
    """Check aggregations.json against the lake."""
    folder = InputFolder.open(settings.input)
    folder.devices = DeviceFolders.of(lake.snapshot())
    if not (trips := folder.control(TRIPS_FILE, Trips)):
        raise SettingsError(f"input: {settings.input!r} has no {TRIPS_FILE}; put one in its root")
    return trips, folder.notices + check_names(
        Rules([], [], {}, {}, None, trips), None, lake, lake.snapshot()
    )


def summarise_trips(work: DeviceTrips) -> int:
    """Bring one device's trip summaries up to date."""
    with device_transaction(work.lake, "trips", work.device) as (transaction, series):
        return compute_trips(transaction, series, work.rules)
