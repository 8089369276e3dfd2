"""The settings of ingest and replay."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from buslake import defaults
from buslake.mqtt.metadata_file import parse_time
from buslake.settings import Location, PoolSettings, Settings

_TOPIC_FILTER = re.compile(r"((\+|[^+#/]*)/)*(\+|#|[^+#/]*)")
_SECONDS = re.compile(r"\d{1,7}(\.\d+)?")


def _topic_filter(text: str) -> str:
    if not text or not _TOPIC_FILTER.fullmatch(text):
        raise ValueError("expected a topic, in which + stands for one whole level and a last # for the rest")
    return text


def offset_seconds(text: str) -> float | None:
    """Read a start or an end as seconds after the first message. Returns None if it is no number."""
    return float(text) if _SECONDS.fullmatch(text) else None


def _moment(value: object) -> str:
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    if offset_seconds(text) is None and parse_time(text) is None:
        raise ValueError("expected seconds after the first message, or a time such as 2022-03-24T18:33:18Z")
    return text


TopicFilter = Annotated[str, AfterValidator(_topic_filter)]
Moment = Annotated[str, BeforeValidator(_moment)]
Name = Annotated[str, Field(min_length=1)]


class IngestSettings(PoolSettings):
    """Which trial files to load, and into which lake."""

    paths: list[Location] = Field(
        min_length=1, description=".metadata files, gzipped or not, or folders that hold them at any depth."
    )
    redo: bool = Field(default=False, description="Load them even if they are loaded already, or forgotten.")


class ReplaySettings(Settings):
    """What to publish, to which broker, and how fast."""

    input: Location | None = Field(default=None, description="The .metadata file to replay.")
    lake: Location | None = Field(default=None, description="The lake that trial or where selects from.")
    trial: Name | None = Field(default=None, description="A trial of the lake, by its id or its file's name.")
    where: Name | None = Field(default=None, description="A SQL condition on the lake's mqtt.messages.")

    include_topics: list[TopicFilter] = Field(default=[], description="Only these topics; + and # match.")
    exclude_topics: list[TopicFilter] = Field(default=[], description="All but these topics; + and # match.")
    include_sources: list[str] = Field(default=[], description="Only these values of msg.source.")
    exclude_sources: list[str] = Field(default=[], description="All but these values of msg.source.")
    start: Moment | None = Field(
        default=None, description="Leave out what is earlier: a time, or seconds after the first message."
    )
    end: Moment | None = Field(default=None, description="Leave out what is later; written like start.")
    sort: bool = Field(default=False, description="Order and pace by header.timestamp.")
    keep_ids: bool = Field(default=False, description="Leave the replay ids in msg as they are.")
    replay_id: UUID | None = Field(default=None, description="The replay's id. Default: a new one.")
    skip: int = Field(default=0, ge=0, description="Go on after this many messages of an earlier replay.")

    real_time: bool = Field(default=False, description="Keep the original gaps between messages.")
    speed: float | None = Field(
        default=None, ge=0.001, le=1e9, description="Pace at this multiple of real time, such as 0.5 or 10."
    )
    max_gap: float | None = Field(
        default=None, ge=0, le=1e9, description="Pace, but wait at most this many seconds between messages."
    )
    rate: float | None = Field(
        default=None, ge=0.001, le=1e9, description="At most so many messages a second."
    )

    host: Name = Field(default=defaults.MQTT_HOST, description="The broker's host.")
    port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        description=f"Default: {defaults.MQTT_PORT}, or {defaults.MQTT_TLS_PORT} with TLS.",
    )
    qos: Literal[0, 1, 2] = Field(default=defaults.MQTT_QOS, description="MQTT quality of service.")
    username: Name | None = Field(default=None, description="Log in under this name.")
    password_env: Name | None = Field(
        default=None,
        pattern=r"^[A-Za-z_]\w*$",
        description=f"The environment variable that holds the password. Default: {defaults.MQTT_PASSWORD_ENV}.",
    )
    password_block: Name | None = Field(
        default=None, description="The name of the Prefect Secret block that holds the password."
    )
    tls: bool = Field(default=False, description="Use TLS, and check the broker's certificate.")
    ca_file: Location | None = Field(default=None, description="Use TLS, and trust these certificates (PEM).")
    cert_file: Location | None = Field(
        default=None, description="Use TLS, with this client certificate (PEM)."
    )
    key_file: Location | None = Field(
        default=None, description="The client's key, if it is not in cert_file."
    )
    reconnect_for: float = Field(
        default=defaults.RECONNECT_FOR_S,
        ge=0,
        le=86400,
        description="Seconds to keep trying after the connection is lost.",
    )

    output: Location | None = Field(default=None, description="Record the bus to this local file meanwhile.")
    wait: float = Field(default=0, ge=0, le=86400, description="Seconds to go on recording at the end.")
    verify: bool = Field(
        default=False, description="Count what a subscriber gets, and await the broker's last count of drops."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.input) == bool(self.trial or self.where):
            raise ValueError("give either a file to replay, or a lake with trial or where")
        if not self.input and not self.lake:
            raise ValueError("trial and where select from a lake; name it")
        for first, second in (
            ("include_topics", "exclude_topics"),
            ("include_sources", "exclude_sources"),
            ("password_env", "password_block"),
            ("keep_ids", "replay_id"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"give {first} or {second}, not both")
        for setting, needed in (
            ("password_env", "username"),
            ("password_block", "username"),
            ("key_file", "cert_file"),
        ):
            if getattr(self, setting) and not getattr(self, needed):
                raise ValueError(f"{setting} needs {needed}")
        for read in (offset_seconds, parse_time):
            start = read(self.start or "")
            end = read(self.end or "")
            if start is not None and end is not None and end < start:
                raise ValueError("end lies before start")
        return self

    @property
    def label(self) -> str:
        return (self.input or self.trial or "a selection").rpartition("/")[2]

    @property
    def paced(self) -> bool:
        return self.real_time or self.speed is not None or self.max_gap is not None

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca_file or self.cert_file)
