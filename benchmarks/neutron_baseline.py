"""The plain way to capture events: a consumer per core, the public deserialiser and pyarrow.

    python -m benchmarks.neutron_baseline ADDRESS TOPIC FOLDER

It keeps no offsets and checks nothing. It gets the one client setting without which it would sleep a
second whenever its queue fills, and delta encoding in place of pyarrow's slow dictionaries.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from streaming_data_types import deserialise_ev44

BATCH_EVENTS = 1 << 20
SCHEMA = pa.schema(
    {
        "source": pa.dictionary(pa.int32(), pa.string()),
        "pulse_time": pa.timestamp("ns"),
        "tof_ns": pa.int32(),
        "pixel_id": pa.int32(),
    }
)
ENCODING = {
    "use_dictionary": ["source"],
    "column_encoding": dict.fromkeys(("pulse_time", "tof_ns", "pixel_id"), "DELTA_BINARY_PACKED"),
    "compression": "none",
    "write_statistics": False,
}


def table(batch):
    sizes = [len(event.time_of_flight) for event in batch]
    sources = pa.array([event.source_name for event in batch]).dictionary_encode()
    columns = [
        pa.DictionaryArray.from_arrays(np.repeat(sources.indices, sizes), sources.dictionary),
        np.repeat([event.reference_time[0] for event in batch], sizes),
        np.concatenate([event.time_of_flight for event in batch]),
        np.concatenate([event.pixel_id for event in batch]),
    ]
    return pa.table(columns, schema=SCHEMA)


def consume(address, topic, folder, worker, workers):
    settings = {"group.id": "baseline", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": address, "enable.partition.eof": True, **settings})
    unread = set(sorted(consumer.list_topics(topic, timeout=30).topics[topic].partitions)[worker::workers])
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
    batch, held, total = [], 0, 0
    with pq.ParquetWriter(f"{folder}/{worker}.parquet", SCHEMA, **ENCODING) as writer:
        while unread:
            for message in consumer.consume(100, 0.1):
                if message.error():
                    unread.discard(message.partition())
                    continue
                batch.append(deserialise_ev44(message.value()))
                held += len(batch[-1].time_of_flight)
                if held >= BATCH_EVENTS:
                    writer.write(table(batch))
                    batch, held, total = [], 0, total + held
        if batch:
            writer.write(table(batch))
    consumer.close()
    return total + held


def main(address, topic, folder):
    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers) as pool:
        print(sum(pool.map(partial(consume, address, topic, folder, workers=workers), range(workers))))


if __name__ == "__main__":
    main(*sys.argv[1:])
