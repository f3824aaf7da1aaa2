"""Kafka clients with safe settings, and topic creation."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    GroupCoordinatorNotAvailableError,
    KafkaConnectionError,
    NoError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    for_code,
)

from counterfoil.contracts import CounterfoilError
from counterfoil.runtime.kafka_security import require_brokers, security_options, why_unreachable
from counterfoil.runtime.kafka_topic_configs import CONFIG_REJECTIONS, find_accepted_configs, is_config_safe
from counterfoil.runtime.settings import Settings
from counterfoil.runtime.supervisor import best_effort

REQUEST_DEADLINE_S = 15
MAX_REPLICAS = 3

READING: dict[str, Any] = {
    # A missing or expired offset is for us to judge: a silent reset would skip messages.
    "auto_offset_reset": "none",
    "isolation_level": "read_committed",
    "fetch_max_bytes": 3_300_000,
    "max_partition_fetch_bytes": 1_100_000,
    # aiokafka has one fetch in flight for each broker, so a long wait on idle partitions stalls busy ones.
    "fetch_max_wait_ms": 100,
}


class TopicError(CounterfoilError):
    pass


class KafkaUnreachable(CounterfoilError, KafkaConnectionError):  # type: ignore[misc]
    __str__ = Exception.__str__


def connection_options(settings: Settings) -> dict[str, Any]:
    return {
        "bootstrap_servers": [address.strip() for address in settings.kafka_bootstrap.split(",")],
        "client_id": "counterfoil",
        "request_timeout_ms": 30_000,
        "metadata_max_age_ms": 5_000,
        **(settings.kafka_connection or security_options(settings)),
    }


@asynccontextmanager
async def connecting(settings: Settings, deadline_s: float = REQUEST_DEADLINE_S) -> AsyncIterator[None]:
    """Around a client's start: gives it a deadline, and its failure a cause."""
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except KafkaConnectionError:
        reason = await why_unreachable(connection_options(settings))
        raise KafkaUnreachable(f"could not connect to Kafka {reason}") from None


@asynccontextmanager
async def open_admin(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**connection_options(settings))
    try:
        async with connecting(settings):
            await admin.start()
            require_brokers(admin._client.cluster.brokers())
        yield admin
    finally:
        await best_effort("close a Kafka client", admin.close())


@asynccontextmanager
async def open_reader(settings: Settings) -> AsyncIterator[AIOKafkaConsumer]:
    """A consumer in no group, which commits nothing."""
    reader = AIOKafkaConsumer(**connection_options(settings), **READING, enable_auto_commit=False)
    try:
        async with connecting(settings):
            await reader.start()
            require_brokers(reader._client.cluster.brokers())
            # No names means all topics. Naming one could auto-create it.
            await reader._client.set_topics([])
        yield reader
    finally:
        await best_effort("close a Kafka client", reader.stop())


async def offset_ranges(
    client: AIOKafkaConsumer, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, range]:
    """The offsets that Kafka holds now, for each partition."""
    if not partitions:
        return {}
    async with asyncio.timeout(REQUEST_DEADLINE_S):
        first = await client.beginning_offsets(list(partitions))
        end = await client.end_offsets(list(partitions))
    return {partition: range(first[partition], end[partition]) for partition in partitions}


async def offsets_at(
    client: AIOKafkaConsumer, moment: datetime, ranges: dict[TopicPartition, range]
) -> dict[TopicPartition, int]:
    """Each partition's first offset at or after a time; the end of its range if there is none yet."""
    async with asyncio.timeout(REQUEST_DEADLINE_S):
        found = await client.offsets_for_times(dict.fromkeys(ranges, max(int(moment.timestamp() * 1000), 0)))
    return {partition: ranges[partition].stop if at is None else at.offset for partition, at in found.items()}


def with_leader(client: AIOKafkaConsumer, partitions: Iterable[TopicPartition]) -> list[TopicPartition]:
    """Asking about a leaderless partition would hang, and take the others along."""
    return [each for each in partitions if client._client.cluster.leader_for_partition(each) not in (None, -1)]


def list_partitions(reader: AIOKafkaConsumer, topics: Iterable[str]) -> list[TopicPartition]:
    """Return the partitions of those `topics` that exist, from the metadata of a client from `open_reader`."""
    return sorted(
        TopicPartition(topic, number) for topic in topics for number in reader.partitions_for_topic(topic) or ()
    )


async def require_access(settings: Settings, topics: Collection[str], group: str) -> None:
    """Subscribing to a missing topic can make the broker create it, and joining a forbidden group only hangs."""
    async with open_admin(settings) as admin, asyncio.timeout(REQUEST_DEADLINE_S):
        if missing := await _missing(admin, settings, topics):
            raise TopicError(
                f"there is no topic {', '.join(missing)}: run `counterfoil migrate`,"
                " or `counterfoil topics` for the ACLs if one may be hidden from us"
            )
        if not await may_see_group(admin, group):
            raise TopicError(f"we have no right to group {group}: `counterfoil topics` lists the ACLs")


async def may_see_group(admin: AIOKafkaAdminClient, group: str) -> bool:
    try:
        await admin.find_coordinator(group)
    except GroupAuthorizationFailedError:
        return False
    except GroupCoordinatorNotAvailableError:
        # A new cluster makes its offsets topic on this first request, after the right has been checked.
        pass
    return True


async def broker_count(admin: AIOKafkaAdminClient) -> int:
    """Counts those that hold a replica too, or a topic made during a restart would stay short of one for good."""
    up = {broker["node_id"] for broker in (await admin.describe_cluster())["brokers"]}
    topics = await admin.describe_topics()
    return len(up.union(*(partition["replicas"] for topic in topics for partition in topic["partitions"])))


async def _missing(admin: AIOKafkaAdminClient, settings: Settings, topics: Collection[str]) -> list[str]:
    return sorted({settings.topic_prefix + topic for topic in topics} - set(await admin.list_topics()))


def topic_configs(replicas: int) -> dict[str, str]:
    """Spelt out, because a broker's default for any of these can lose a message that it has acknowledged."""
    return {
        "cleanup.policy": "delete",
        "min.insync.replicas": str(min(replicas, 2)),
        "retention.bytes": "-1",
        "retention.ms": "-1",
        "unclean.leader.election.enable": "false",
    }


async def _create_topics(
    admin: AIOKafkaAdminClient, names: Collection[str], partition_count: int, replica_count: int
) -> list[tuple[Any, ...]]:
    """Create the topics, and return the name, error code and error message of each.

    A config that the broker rejects is omitted if its effective value is safe. That is checked before the topic
    exists, because a repeated call skips existing topics.
    """
    configs = topic_configs(replica_count)

    async def create(topic_names: Iterable[str], requested: dict[str, str]) -> list[tuple[Any, ...]]:
        topics = [NewTopic(name, partition_count, replica_count, topic_configs=requested) for name in topic_names]
        return list((await admin.create_topics(topics)).topic_errors)

    results = []
    for result in await create(names, configs):
        topic, error_code, *explanation = result
        if for_code(error_code) not in CONFIG_REJECTIONS or not (
            accepted := await find_accepted_configs(admin, topic, partition_count, replica_count, configs)
        ):
            results.append(result)
            continue
        accepted_configs, effective_configs = accepted
        for name in sorted(configs.keys() - accepted_configs.keys()):
            if (value := effective_configs.get(name)) is None:
                reason = "does not report the effective value, which needs DescribeConfigs on the topic"
            elif not is_config_safe(name, value, replica_count):
                reason = f"its effective value {value} can lose messages"
            else:
                continue
            raise TopicError(
                f"could not create topic {topic}: the broker rejects {name}={configs[name]} {explanation}, and"
                f" {reason}. Create the topic yourself, and check it with `counterfoil doctor`"
            )
        results += await create([topic], accepted_configs)
    return results


async def ensure_topics(settings: Settings, topics: Collection[str]) -> list[str]:
    """Create those of the topics that are missing, and return their names. Safe to repeat and to race."""
    async with open_admin(settings) as admin, asyncio.timeout(4 * REQUEST_DEADLINE_S):
        missing = await _missing(admin, settings, topics)
        if not missing:
            return []
        replicas = settings.replication_factor or min(await broker_count(admin), MAX_REPLICAS)
        topic_errors = await _create_topics(admin, missing, settings.partitions, replicas)
        created = []
        for name, code, *explanation in topic_errors:
            if for_code(code) is NoError:
                created.append(name)
            elif for_code(code) is TopicAuthorizationFailedError:
                raise TopicError(
                    f"we have no right to create topic {name}: ask for what `counterfoil topics` lists,"
                    " and run `counterfoil migrate --no-topics`"
                )
            elif for_code(code) is not TopicAlreadyExistsError:
                raise TopicError(f"could not create topic {name}: {for_code(code).__name__} {explanation}")
        while await _missing(admin, settings, topics):  # noqa: ASYNC110 - Kafka sends no signal
            await asyncio.sleep(0.02)
        return sorted(created)
