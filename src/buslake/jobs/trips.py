"""The trips job: plan, summarise each device, refresh the mapping."""

from dataclasses import dataclass, field
from typing import NamedTuple

from buslake.can.backlog.derive import device_transaction
from buslake.can.days import day_folder
from buslake.can.derived.trips import compute_trips, period
from buslake.can.inputs.folder import Folder
from buslake.can.inputs.name_check import check_names
from buslake.can.inputs.rules import TRIPS_FILE, Rules, Trips
from buslake.can.settings import TripSettings
from buslake.errors import SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner, explain
from buslake.jobs.summary import Summary, counted, first_few
from buslake.lake.lake import Lake


@dataclass
class TripSummary(Summary):
    first_day: str
    last_day: str
    devices: int
    trips: int = 0
    """Those that were new or had changed."""
    failures: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.failures)

    def lines(self) -> list[str]:
        head = (
            f"Wrote {counted(self.trips, 'new or changed trip')} of {counted(self.devices, 'device')} "
            f"for {self.first_day} to {self.last_day}"
            + (f"; {len(self.failures)} failed." if self.failures else ".")
        )
        return [head, *first_few(self.failures), *first_few(self.notices)]


class DeviceTrips(NamedTuple):
    lake: Lake
    rules: Trips
    device: str


def plan_trips(settings: TripSettings, lake: Lake) -> tuple[Trips, list[str]]:
    """Check aggregations.json against the lake."""
    folder = Folder.open(settings.input)
    if not (trips := folder.control(TRIPS_FILE, Trips)):
        raise SettingsError(f"{settings.input} has no {TRIPS_FILE}")
    return trips, folder.notices + check_names(
        Rules([], [], {}, {}, None, trips), None, lake, lake.snapshot()
    )


def summarise_trips(work: DeviceTrips) -> int:
    """Bring one device's trip summaries up to date."""
    with device_transaction(work.lake, "trips", work.device) as (transaction, series):
        return compute_trips(transaction, series, work.rules)


def run(settings: TripSettings, runner: Runner) -> TripSummary:
    lake = Lake.existing(settings.lake)
    rules, notices = runner.call(plan_trips, settings, lake)
    devices = sorted({device for cluster in rules.device_clusters for device in cluster.devices})
    first, last = (day_folder(day).replace("/", "-") for day in period(rules))
    summary = TripSummary(first, last, len(devices), notices=notices)
    outcomes = runner.map(summarise_trips, [DeviceTrips(lake, rules, d) for d in devices], settings.pool_size)
    for done, (work, outcome) in enumerate(outcomes, 1):
        if isinstance(outcome, Exception):
            summary.failures.append(f"device {work.device}: {explain(outcome)}")
        else:
            summary.trips += outcome
        runner.progress(done, len(devices), work.device)
    runner.call(refresh_mapping, lake)
    return summary
