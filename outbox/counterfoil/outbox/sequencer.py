"""Issues order headers, and records the partition counts that the relay uses."""

import json
from collections.abc import Iterable, Mapping

from aiokafka.cluster import ClusterMetadata

from counterfoil.contracts.ordering import Routing, build_order_header
from counterfoil.outbox.packing import Destination, Header
from counterfoil.runtime.lease import Lease

_COUNTER_BITS = 40

# The stored epoch covers a clock that steps back, and the clock covers a restore that lowers the stored epoch.
_START_EPOCH = """
INSERT INTO counterfoil.outbox_state AS state (epoch, partition_counts)
VALUES (date_part('epoch', clock_timestamp())::bigint, $1::text::jsonb)
ON CONFLICT (is_singleton) DO UPDATE
SET epoch = greatest(state.epoch + 1, excluded.epoch),
    partition_counts = excluded.partition_counts || state.partition_counts
RETURNING outbox_id, epoch, resize_count, partition_counts::text
"""
_SAVE_PARTITION_COUNTS = "UPDATE counterfoil.outbox_state SET resize_count = $1, partition_counts = $2::text::jsonb"


class Sequencer:
    """Call `start_epoch` after each acquisition of `lease`, before any other method."""

    def __init__(self, lease: Lease, topic_prefix: str) -> None:
        self._lease = lease
        self._topic_prefix = topic_prefix
        self.outbox_id = ""
        self._sequence = 0
        self._resize_count = 0
        self._partition_counts: dict[str, int] = {}

    async def start_epoch(self, cluster: ClusterMetadata) -> None:
        """Continue above every sequence that an earlier relay of this outbox has used."""
        # A relay of format version 1 stored no counts, so a topic's count is stored before its first send.
        topics = (topic for topic in cluster.topics() if topic.startswith(self._topic_prefix))
        current_counts = {topic: len(cluster.partitions_for_topic(topic)) for topic in topics}
        async with self._lease.transaction() as connection:
            (state,) = await connection.fetch(_START_EPOCH, json.dumps(current_counts))
        self.outbox_id, epoch, self._resize_count, partition_counts = state
        self._sequence = epoch << _COUNTER_BITS
        self._partition_counts = json.loads(partition_counts)

    async def get_routings(self, cluster: ClusterMetadata, destinations: Iterable[Destination]) -> dict[str, Routing]:
        """Return the routing of each topic in `destinations`, after storing any new partition count.

        `destinations` must have been computed from `cluster` with no await in between.
        """
        counts = {topic: len(cluster.partitions_for_topic(topic)) for topic in {topic for topic, _ in destinations}}
        if not counts.items() <= self._partition_counts.items():
            is_resize = any(self._partition_counts.get(topic, count) != count for topic, count in counts.items())
            resize_count, partition_counts = self._resize_count + is_resize, self._partition_counts | counts
            async with self._lease.transaction() as connection:
                await connection.execute(_SAVE_PARTITION_COUNTS, resize_count, json.dumps(partition_counts))
            self._resize_count, self._partition_counts = resize_count, partition_counts
        return {topic: Routing(self.outbox_id, self._resize_count, count) for topic, count in counts.items()}

    def build_next_headers(self, routings: Mapping[str, Routing], topics: Iterable[str]) -> dict[str, Header]:
        """Return an order header for each of `topics`, all with the next sequence."""
        self._sequence += 1
        return {topic: build_order_header(routings[topic], self._sequence) for topic in topics}
