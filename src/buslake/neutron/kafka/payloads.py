"""Looking into messages that are not being stored: their times, and where their rows came from."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from buslake.neutron.kafka.cluster import KafkaCluster, Partition, partition_of
from buslake.neutron.schemas.batch import MessageBatch, sent_ns
from buslake.neutron.schemas.flatbuffer import Integers
from buslake.neutron.schemas.registry import DecodedBatch, decode
from buslake.neutron.tables import PULSE_MESSAGES, StoredTable

_MARKERS = 8
"""How many offsets in a row may hold transaction markers."""


def decoded(messages: Sequence[Message]) -> DecodedBatch:
    return decode(MessageBatch(messages), {"instrument": "", "update_id": 0})


def times_in(table: StoredTable, rows: pa.Table) -> Integers:
    return np.asarray(rows[table.time_column].cast(pa.int64()))


def origins_of(rows: pa.Table) -> list[tuple[str, int, int]]:
    columns = (rows[name].to_numpy().tolist() for name in ("topic", "kafka_partition", "kafka_offset"))
    return list(zip(*columns, strict=True))


def times_at(cluster: KafkaCluster, offsets: Mapping[Partition, int]) -> dict[Partition, int]:
    """The time of the message at each offset: its first pulse, or else its sending. With no message it is now."""
    found: dict[Partition, int] = {}
    ends = cluster.ends(offsets)
    for messages in cluster.scan({key: range(at, ends[key])[:_MARKERS] for key, at in offsets.items()}):
        for message in messages:
            if (key := partition_of(message)) not in found:
                pulses = decoded([message]).of(PULSE_MESSAGES)
                found[key] = int(times_in(PULSE_MESSAGES, pulses[0])[0]) if pulses else sent_ns(message)
    return dict.fromkeys(offsets, time.time_ns()) | found
