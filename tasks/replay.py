"""The tasks of `metadata_replay`."""

from typing import cast

from prefect.blocks.system import Secret

from buslake.errors import SettingsError
from buslake.jobs import replay
from buslake.tasks.runner import step_task

select_lines = step_task("select-lines", replay.select_lines, lambda count: f"{count:,} lines selected")
publish_trial = step_task(
    "publish-trial", replay.publish_trial, lambda count: f"the broker acknowledged {count:,} messages"
)


def read_password(block: str) -> str:
    """It is no task, so that the password is never a task's result."""
    try:
        return str(cast(Secret[str], Secret.load(block)).get())
    except ValueError:
        raise SettingsError("password_block names no Secret block on this Prefect server") from None
