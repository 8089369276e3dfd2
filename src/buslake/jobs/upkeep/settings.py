"""The settings of the jobs that look after a lake."""

from datetime import date
from typing import Annotated, ClassVar, Self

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
        title="Days to keep",
        description="Remove for good the data that is older, such as 365. Empty: keep it all.",
    )


class RepairSettings(LakeSettings):
    """Which lake to repair."""

    dry_run: bool = Field(default=False, description="Only say what a repair would do.")


class ForgetSettings(LakeSettings):
    """What to remove for good: the rows that meet all the selectors given."""

    leading_fields: ClassVar[tuple[str, ...]] = ("lake",)

    device: Name | None = Field(default=None, description="A CAN device, such as 2F6913DB.")
    input: Location | None = Field(
        default=None,
        description="An input as in meta.sources, or a folder of them, such as /data/logs/2F6913DB.",
    )
    table: Name | None = Field(default=None, description="A table as in meta.tables, such as can.can1_eec1.")
    trial: Name | None = Field(
        default=None, description="An MQTT trial, by its id or its file's name, such as trial-7.metadata."
    )
    run: Name | None = Field(
        default=None, description="A neutron run, by its name or its run_id, such as 33314."
    )
    before: Annotated[date, BeforeValidator(_as_date)] | None = Field(
        default=None, description="Data from before this day began, in UTC."
    )
    yes: bool = Field(
        default=False,
        title="Remove",
        description="Off: only show what would go. On: remove it, which cannot be undone.",
    )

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
            raise ValueError("say what to forget: `device`, `input`, `table`, `trial`, `run` or `before`")
        return self
