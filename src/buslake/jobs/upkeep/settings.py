"""The settings of the jobs that look after a lake."""

from datetime import date
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from buslake.settings import LakeSettings, Location, PoolSettings


def _as_date(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return date.fromisoformat(value.strip().replace("/", "-"))
    except ValueError:
        raise ValueError("expected a day such as 2024-05-01") from None


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class CompactSettings(PoolSettings):
    """Which lake to compact, and how long it keeps its data."""

    keep_days: int | None = Field(
        default=None,
        ge=1,
        le=100_000,
        strict=True,
        description="Forget data older than this. Default: keep it all.",
    )


class RepairSettings(LakeSettings):
    """Which lake to repair."""

    dry_run: bool = Field(default=False, description="Only say what a repair would do.")


class ForgetSettings(LakeSettings):
    """What to remove for good: the rows that meet all the selectors given."""

    device: Name | None = Field(default=None, description="A CAN device.")
    input: Location | None = Field(
        default=None, description="An input as in meta.sources, or a folder of them."
    )
    table: Name | None = Field(default=None, description="A table as in meta.tables.")
    trial: Name | None = Field(default=None, description="An MQTT trial, by its id or its file's name.")
    run: Name | None = Field(default=None, description="A neutron run, by its name or its run_id.")
    before: Annotated[date, BeforeValidator(_as_date)] | None = Field(
        default=None, description="Data from before this day began, in UTC."
    )
    yes: bool = Field(default=False, description="Remove it. Without this the run only shows what would go.")

    @property
    def selection(self) -> str:
        """The selectors in words."""
        given = self.model_dump(
            include={"device", "input", "table", "trial", "run", "before"}, exclude_none=True
        )
        return ", ".join(f"{name} {value}" for name, value in given.items())

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if not self.selection:
            raise ValueError("say what to forget: device, input, table, trial, run or before")
        return self
