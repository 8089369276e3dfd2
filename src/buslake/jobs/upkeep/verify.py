"""The verify job: compare a lake's files with its commits."""

from buslake.jobs.runner import Runner
from buslake.jobs.summaries.upkeep import VerifySummary
from buslake.lake.lake import Lake
from buslake.lake.upkeep import verification
from buslake.settings import LakeSettings


def run(settings: LakeSettings, runner: Runner) -> VerifySummary:
    return VerifySummary(*runner.call(verification.verify, Lake.existing(settings.lake)))
