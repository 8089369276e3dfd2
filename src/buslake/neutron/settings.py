"""The settings of a capture."""

import re
from datetime import UTC, date, datetime
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from buslake import defaults
from buslake.neutron.structure import TOPIC_NAME
from buslake.settings import LakeSettings, Location

START_MODES = ("now", "start-of-run", "earliest")
ADDRESS = r"^[\w.:\[\]-]+(, ?[\w.:\[\]-]+)*$"

_PASSED_THROUGH = re.compile(
    r"(security|sasl|ssl|enable\.ssl|https|client|broker\.address)\.[\w.]+|group\.id"
)
_RUNS_CODE = re.compile(r"kinit\.cmd|ssl\.engine|ssl\.providers")
_SECRET = re.compile(r"password|passphrase|secret|key\.pem|oauthbearer\.config|jaas")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_folded)
Topics = Annotated[list[Annotated[str, Field(pattern=TOPIC_NAME)]], BeforeValidator(_as_list)]
SecretName = Annotated[str, Field(pattern=r"^(env:[A-Za-z_]\w*|block:[a-z0-9-]+)$")]


def _topics(kind: str, suffix: str) -> str:
    return (
        f"Topics of {kind}. Empty: those in the facilities file, else INSTRUMENT{suffix} and its runs' own."
    )


class CaptureSettings(LakeSettings):
    """Which Kafka stream to capture, from where, and how its live workspace accumulates."""

    leading_fields: ClassVar[tuple[str, ...]] = (
        "instrument",
        "address",
        "lake",
        "start_from",
        "duration",
        "until_caught_up",
        "update_every",
    )

    instrument: str = Field(
        pattern=r"^[\w.-]([\w .-]{0,98}[\w.-])?$", description="The instrument's name, such as SANS2D."
    )
    aliases: Annotated[list[str], BeforeValidator(_as_list)] = Field(
        default=[],
        description="Other names that its run starts give it. Starts of other instruments are ignored.",
    )
    address: str | None = Field(
        title="Brokers",
        default=None,
        pattern=ADDRESS,
        description="HOST:PORT, separated by commas, such as kafka1:9092,kafka2:9092. Give this or a facilities file.",
    )
    facilities: Location | None = Field(
        title="Facilities file",
        default=None,
        description="A Mantid Facilities.xml, such as /opt/mantid/instrument/Facilities.xml. It gives the "
        "brokers, listener and topics that are left empty here.",
    )
    facility: str | None = Field(
        default=None,
        description="The facility, such as ISIS, if that file lists the instrument under several.",
    )
    listener: Annotated[Literal["event", "histo"] | None, AnyCase] = Field(
        default=None, description="event or histo. Empty: from the facilities file, else event."
    )
    start_from: str = Field(
        default=defaults.START_FROM,
        description="now, start-of-run, earliest, or a time such as 2025-03-01T14:30:00 (UTC unless it gives a zone). "
        "A known stream resumes, and first fills in what it never read since then.",
    )
    update_every: float = Field(
        title="Update every (s)",
        default=defaults.UPDATE_EVERY_S,
        ge=0,
        le=3600,
        description="Seconds between commits. 0 reads what is there, and ends.",
    )
    accumulation: Annotated[Literal["add", "replace", "append"] | None, AnyCase] = Field(
        default=None,
        description="add, replace or append: how the workspace takes each update. "
        "Empty: add for events, replace for histograms.",
    )
    run_transition: Annotated[Literal["restart", "stop", "rename"], AnyCase] = Field(
        default=defaults.RUN_TRANSITION,
        description="When a run ends: let the next one overwrite the workspace, end the capture, or keep "
        "the workspace as OUTPUT_RUN.",
    )
    output_name: str | None = Field(
        title="Workspace name",
        default=None,
        min_length=1,
        max_length=200,
        description="The name in neutron.workspaces. Empty: the instrument, with _histo for histograms.",
    )
    until_caught_up: bool = Field(default=False, description="End once every partition was read to its end.")
    duration: float | None = Field(
        title="Duration (s)",
        default=None,
        gt=0,
        le=1e9,
        description="End after this many seconds, such as 600. Empty: run until cancelled.",
    )
    grace: float = Field(
        title="Grace (s)",
        default=defaults.GRACE_S,
        ge=0,
        le=3600,
        description="Seconds to wait for late data before a run counts as finished.",
    )
    broker_timeout: float = Field(
        title="Broker timeout (s)",
        default=120,
        gt=0,
        le=1e9,
        description="Seconds for which a lost broker is awaited before failing.",
    )
    event_topics: Topics = Field(default=[], description=_topics("detector events", "_events"))
    monitor_topics: Topics = Field(default=[], description=_topics("monitor events", "_monitors"))
    sample_topics: Topics = Field(default=[], description=_topics("sample logs", "_sampleEnv"))
    chopper_topics: Topics = Field(default=[], description=_topics("chopper times", "_choppers"))
    run_topics: Topics = Field(
        default=[],
        description="Topics of run starts and stops. Empty: those in the facilities file, else INSTRUMENT_runInfo.",
    )
    histogram_topics: Topics = Field(
        default=[],
        description="Topics of histograms. Empty: those that its runs name, and for the histogram "
        "listener INSTRUMENT_eventSum.",
    )
    log_lookback: int = Field(
        default=100_000,
        ge=0,
        le=100_000_000,
        description="How many earlier messages of each sample partition to search for logs' last values.",
    )
    idf_folder: Location | None = Field(
        title="IDF folder",
        default=None,
        description="A folder of Mantid instrument definitions, for runs that bring no geometry.",
    )
    event_ids: Annotated[Literal["spectra", "detectors"], AnyCase] = Field(
        title="Event IDs",
        default="spectra",
        description="What the ids in events are when the run has a detector-spectrum map. Mantid takes them "
        "for spectra.",
    )
    tof_bin_us: float = Field(
        title="Time-of-flight bin (µs)",
        default=100,
        ge=0.001,
        le=1e7,
        description="Width of a time-of-flight bin in spectra and workspaces.",
    )
    kafka: dict[str, str | bool | int] = Field(
        title="Kafka properties",
        default={},
        description="librdkafka's SASL, TLS and client properties, such as "
        '{"security.protocol": "SSL"}. No secrets.',
    )
    kafka_secrets: dict[str, SecretName] = Field(
        default={},
        description='Secret properties, such as {"sasl.password": "block:beamline"}. Each is env:VARIABLE, or '
        "block:NAME of a Prefect Secret block.",
    )

    @property
    def start_time(self) -> datetime | None:
        return None if self.start_from in START_MODES else datetime.fromisoformat(self.start_from)

    @field_validator("start_from", mode="before")
    @classmethod
    def _mode_or_time(cls, value: object) -> str:
        text = value.isoformat() if isinstance(value, date) else str(value).strip()
        if (mode := text.lower().replace("_", "-")) in START_MODES:
            return mode
        try:
            instant = datetime.fromisoformat(text.upper())
        except ValueError:
            raise ValueError(
                f"expected {', '.join(START_MODES)} or a time like 2025-03-01T14:30:00"
            ) from None
        return instant.replace(tzinfo=instant.tzinfo or UTC).isoformat()

    @field_validator("kafka", "kafka_secrets", mode="before")
    @classmethod
    def _dotted_keys(cls, value: object) -> object:
        """Flatten nested tables into dotted keys, since TOML reads an unquoted `sasl.username` as nested."""
        while isinstance(value, dict) and any(isinstance(inner, dict) for inner in value.values()):
            flat: dict[object, object] = {}
            for key, inner in value.items():
                if isinstance(inner, dict):
                    flat |= {f"{key}.{name}": item for name, item in inner.items()}
                else:
                    flat[key] = inner
            value = flat
        return value

    @model_validator(mode="after")
    def _safe_properties(self) -> Self:
        for key in (*self.kafka, *self.kafka_secrets):
            if not _PASSED_THROUGH.fullmatch(key) or _RUNS_CODE.search(key):
                raise ValueError(
                    f"the Kafka property {key} cannot be set; only SASL, TLS and client ones can"
                )
            if key in self.kafka and _SECRET.search(key):
                raise ValueError(
                    f'{key} is a secret: give it in kafka_secrets, as "env:NAME" or "block:NAME"'
                )
        return self
