"""A Kafka producer whose produce requests have a size limit."""

from collections import Counter
from collections.abc import Set
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition

from counterfoil.runtime.settings import Settings

# Upper bounds for the request header with its client and transactional ids, and for one topic name and partition.
_REQUEST_OVERHEAD_BYTES = 2048
_BATCH_OVERHEAD_BYTES = 300


def get_max_batch_bytes(settings: Settings) -> int:
    """Return the size of the largest record batch that fits in one produce request."""
    return settings.kafka_max_request_bytes - _REQUEST_OVERHEAD_BYTES - _BATCH_OVERHEAD_BYTES


def create_producer(settings: Settings, **options: Any) -> AIOKafkaProducer:
    """Return an unstarted producer that keeps each request, including a retry, within `kafka_max_request_bytes`.

    aiokafka merges the first batch of every partition that a broker leads into one request, and applies its
    `max_request_size` only to single records. A broker closes the connection on an oversized request, which
    aiokafka then retries indefinitely. The caller must keep each batch within `get_max_batch_bytes`.
    """
    producer = AIOKafkaProducer(**options)
    limit_bytes = settings.kafka_max_request_bytes - _REQUEST_OVERHEAD_BYTES
    accumulator = producer._message_accumulator
    drain_by_nodes, get_leader = accumulator.drain_by_nodes, producer.client.cluster.leader_for_partition

    def drain_within_limit(ignore_nodes: Set[int], muted_partitions: Set[TopicPartition]) -> Any:
        request_sizes: Counter[int | None] = Counter()
        deferred_partitions = set(muted_partitions)
        # Partitions are in arrival order and each broker's first is always drained, so none starves.
        for partition, batches in accumulator._batches.items():
            if partition not in muted_partitions:
                leader, size = get_leader(partition), batches[0]._builder.size() + _BATCH_OVERHEAD_BYTES
                request_size = request_sizes[leader]
                if request_size and request_size + size > limit_bytes:
                    deferred_partitions.add(partition)
                else:
                    request_sizes[leader] += size
        return drain_by_nodes(ignore_nodes, deferred_partitions)

    accumulator.drain_by_nodes = drain_within_limit
    return producer
