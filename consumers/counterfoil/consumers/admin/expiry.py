"""Finds unread records that Kafka's retention is going to delete."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAuthorizationFailedError

from counterfoil.consumers.admin.sampling import sample_records
from counterfoil.runtime import Settings, open_admin
from counterfoil.runtime.kafka import offsets_at

WARNING_FRACTION = 0.5
_SIZE_SAMPLE_COUNT = 100


class _Retention(NamedTuple):
    """A negative value is unlimited. The defaults are Kafka's, and apply to a topic whose configs cannot be read."""

    duration_ms: int = 7 * 86_400_000
    size_bytes: int = -1


async def count_expiring_records(
    reader: AIOKafkaConsumer, settings: Settings, unread: Sequence[tuple[TopicPartition, range]]
) -> list[int]:
    """Return, for each range of unread offsets, how many have used `WARNING_FRACTION` of their topic's retention."""
    if not unread:
        return []
    retentions = await _read_retentions(settings, {partition.topic for partition, _ in unread})
    counts = []
    for partition, offsets in unread:
        retention, count = retentions[partition.topic], 0
        if offsets and retention.duration_ms >= 0:
            now = datetime.now(UTC)
            # Kafka expires records by their timestamps too. The minimum keeps a huge retention.ms in datetime's range.
            cutoff = now - timedelta(seconds=min(retention.duration_ms * WARNING_FRACTION / 1000, now.timestamp()))
            count = (await offsets_at(reader, cutoff, {partition: offsets}))[partition] - offsets.start
        if offsets and retention.size_bytes >= 0:
            count = max(count, await _count_beyond_size(reader, partition, offsets, retention.size_bytes))
        counts.append(min(max(count, 0), len(offsets)))
    return counts


async def _read_retentions(settings: Settings, topics: Collection[str]) -> dict[str, _Retention]:
    async with open_admin(settings) as admin:
        resources = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics]
        (response,) = await admin.describe_configs(resources)
    default = _Retention()
    retentions = dict.fromkeys(topics, default)
    for _, _, _, topic, entries in response.resources:
        configs = {name: value for name, value, *_ in entries if value is not None}
        if "delete" in configs.get("cleanup.policy", "delete"):
            duration_ms = int(configs.get("retention.ms", default.duration_ms))
            retentions[topic] = _Retention(duration_ms, int(configs.get("retention.bytes", default.size_bytes)))
        else:
            retentions[topic] = _Retention(-1, -1)
    return retentions


async def _count_beyond_size(
    reader: AIOKafkaConsumer, partition: TopicPartition, offsets: range, size_bytes: int
) -> int:
    """Estimate the count from the mean size of a sample, because a log's real size needs a cluster ACL."""
    records = []
    with suppress(TopicAuthorizationFailedError):
        records = await sample_records(reader, partition, offsets[:_SIZE_SAMPLE_COUNT])
    sample_bytes = sum(
        len(record.key or b"")
        + len(record.value or b"")
        + sum(len(name) + len(value or b"") for name, value in record.headers)
        for record in records
    )
    return len(offsets) - int(size_bytes * WARNING_FRACTION * len(records) / sample_bytes) if sample_bytes else 0
