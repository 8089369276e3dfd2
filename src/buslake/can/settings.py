"""Settings of the CAN jobs."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator

from buslake import defaults
from buslake.settings import Location, PoolSettings


class TripSettings(PoolSettings):
    """Where the logs and their lake are."""

    input: Location = Field(
        description="The folder or bucket URL that holds the logs, DBCs and control files."
    )


class DecodeSettings(TripSettings):
    """Where the logs are, and how to decode them."""

    out_of_range: Literal["keep", "null"] = Field(
        default=defaults.OUT_OF_RANGE,
        description="What becomes of a value outside its DBC range. In J1939 and NMEA 2000 it is always NULL.",
    )
    timezone: str = Field(
        default=defaults.TIMEZONE,
        description="The zone of logs whose start time is flagged as local, such as Europe/Berlin.",
    )
    dbc_encoding: str | dict[str, str] = Field(
        default="",
        description="The encoding of the DBCs, such as gbk, or of some by file name. UTF-8 and cp1252 need none.",
    )
    functions: dict[str, Annotated[str, Field(pattern=r"^[\w.]+[:.]\w+$")]] = Field(
        default={},
        description="Your own functions for custom-messages.json: name to package.module:function.",
    )

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError("not a time zone; expected a name such as Europe/Berlin") from None
        return name


class BacklogSettings(DecodeSettings):
    """Which logs to decode, and how."""

    backlog: Location | None = Field(
        default=None,
        description="The file that selects the logs. Default: backlog.json in the input, if it is there.",
    )
    all: bool = Field(default=False, description="Decode every log, whatever any backlog file says.")
    redo: bool | str = Field(
        default=False,
        description="Also decode unchanged and forgotten logs: all, or those whose path in the input starts so.",
    )
