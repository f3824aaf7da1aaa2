"""Sorts records by partition, as the Java client would, and builds Kafka's record batches. No I/O."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from aiokafka.cluster import ClusterMetadata
from aiokafka.producer.message_accumulator import BatchBuilder
from murmurhash2 import murmurhash2

from counterfoil.contracts import headers_of

NO_PARTITION = -1
_JAVA_SEED = 0x9747B28C
_KEYLESS_RUN = 64

Record = Sequence[Any]
"""id, topic, key, data, attributes. Outbox rows go through as the driver made them."""

Destination = tuple[str, int]
"""Kafka's name for a topic, and a partition: `NO_PARTITION` if the topic is unknown."""

type Header = tuple[str, bytes]

_get_topic = itemgetter(1)


def by_destination(
    records: Sequence[Record], cluster: ClusterMetadata, topic_prefix: str
) -> dict[Destination, list[Record]]:
    by_topic: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_topic[record[1]].append(record)
    queues: dict[Destination, list[Record]] = {}
    for name, topic_records in by_topic.items():
        topic = topic_prefix + name
        count = len(cluster.partitions_for_topic(topic) or ())
        if not count:
            queues[topic, NO_PARTITION] = topic_records
            continue
        partitions: dict[int, list[Record]] = defaultdict(list)
        for record in topic_records:
            key = record[2]
            spread = record[0] // _KEYLESS_RUN if key is None else murmurhash2(key, _JAVA_SEED) & 0x7FFFFFFF
            partitions[spread % count].append(record)
        queues.update(((topic, partition), queue) for partition, queue in partitions.items())
    return queues


def split_into_stages(records: Sequence[Record]) -> list[Sequence[Record]]:
    """Split `records` into the fewest lists in which no key has two topics, keeping each key's order.

    Kafka orders only the records of one partition. Sending the stages one after another orders a key across topics.
    """
    if len(set(map(_get_topic, records))) <= 1:
        return [records] if records else []
    stages: list[list[Record]] = [[]]
    last_topics: dict[bytes, str] = {}
    stage_indexes: dict[bytes, int] = {}
    for record in records:
        topic, key = record[1], record[2]
        if key is not None and last_topics.setdefault(key, topic) != topic:
            last_topics[key] = topic
            stage_indexes[key] = stage_indexes.get(key, 0) + 1
            if stage_indexes[key] == len(stages):
                stages.append([])
        stages[stage_indexes.get(key, 0)].append(record)
    return list(stages)


def batch_from(
    queue: Sequence[Record], order_headers: Iterable[Header], max_bytes: int, *, is_transactional: bool = False
) -> BatchBuilder:
    """Build a batch of as many leading records as fit, and at least one, each with its item of `order_headers`."""
    batch = BatchBuilder(max_bytes, compression_type=0, is_transactional=is_transactional)
    # Its own append() is a Python wrapper that costs as much as the compiled one under it.
    append, now_ms, count = batch._builder.append, int(time.time() * 1000), 0
    for record, order_header in zip(queue, order_headers, strict=False):
        headers = headers_of(record[4])
        headers.append(order_header)
        if append(count, now_ms, record[2], record[3], headers) is None:
            break
        count += 1
    batch._relative_offset = count
    batch.close()
    return batch
