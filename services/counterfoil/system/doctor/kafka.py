"""Whether Kafka keeps what it acknowledged, and each key in one partition."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError, for_code
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.protocol.admin import ApiVersionRequest

from counterfoil.consumers import Consumer
from counterfoil.consumers.admin.sampling import sample_records
from counterfoil.contracts import CounterfoilError
from counterfoil.contracts.envelope import MAX_MESSAGE_BYTES
from counterfoil.contracts.ordering import ORDER_HEADER
from counterfoil.runtime import Settings, describe, offset_ranges, open_admin, open_reader
from counterfoil.runtime.kafka import (
    MAX_REPLICAS,
    REQUEST_DEADLINE_S,
    broker_count,
    connecting,
    connection_options,
    may_see_group,
    with_leader,
)
from counterfoil.runtime.kafka_producer import create_producer
from counterfoil.runtime.kafka_topic_configs import MIN_RETENTION_MS, is_config_safe
from counterfoil.runtime.supervisor import best_effort
from counterfoil.system.declarations import UNDECLARED_TYPES_FIX, describe_undeclared_types
from counterfoil.system.doctor.findings import Findings, Level
from counterfoil.system.needs import Needs

_BATCH_OVERHEAD_BYTES = 1000
_SAMPLED_RECORDS = 50
# A broker does not tell its version. This request came with 2.8, as did idempotent writes with no cluster ACL.
_DESCRIBE_CLUSTER = 60
_ASK_FOR_ACLS = "Ask for the ACLs that `counterfoil topics` lists"


async def examine_kafka(
    found: Findings,
    settings: Settings,
    needs: Needs,
    consumers: Collection[Consumer],
    partitions_read: Mapping[str, int],
) -> None:
    try:
        async with open_admin(settings) as admin, asyncio.timeout(4 * REQUEST_DEADLINE_S):
            brokers = await broker_count(admin)
            found.add("ok", "reachable", f"{brokers} broker(s), over {settings.kafka_protocol}")
            await _version(found, admin)
            for group in needs.names("group", "Read"):
                visible = await may_see_group(admin, group)
                fact = "we may see it" if visible else "we have no right to it"
                found.about(group).expect("group", visible, fact, risk="nothing is consumed", fix=_ASK_FOR_ACLS)
            # All of them, because naming one could auto-create it.
            present = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
            for name in (topic.name for topic in needs.topics):
                about = found.about(name)
                if name not in present:
                    missing = "it does not exist, or we have no right to see it"
                    about.add("failure", "topic", missing, "Run `counterfoil migrate`, or see `counterfoil topics`")
                    continue
                replicas = _replicas(about, present[name], brokers)
                await _configs(about, admin, name, replicas)
                if name in partitions_read:
                    _partition_count(about, len(present[name]), partitions_read[name])
        async with open_reader(settings) as reader:
            for consumer in consumers:
                await _check_types(found.about(consumer.name), reader, settings, consumer)
            for name in sorted(present.keys() & needs.names("topic", "Read")):
                await _placement(found.about(name), reader, name, len(present[name]))
    except (CounterfoilError, KafkaError, TimeoutError) as error:
        detail = str(error) if isinstance(error, CounterfoilError) else describe(error)
        found.add("failure", "reachable", detail, "Check the COUNTERFOIL_KAFKA_* settings, and that a broker is up")
        return
    if written := needs.names("topic", "Write"):
        await _check_producer(found, settings)
        found.add("unchecked", "write", f"only writing would prove the right to {', '.join(written)}")


async def _check_producer(found: Findings, settings: Settings) -> None:
    """Start an idempotent producer, as the relay does. A transactional one would fence a running relay."""
    producer = create_producer(settings, **connection_options(settings), acks="all", enable_idempotence=True)
    try:
        async with connecting(settings):
            await producer.start()
    except (KafkaError, TimeoutError) as error:
        detail = f"an idempotent producer could not start, so the relay sends nothing: {describe(error)}"
        fix = f"{_ASK_FOR_ACLS}. On Amazon MSK with IAM, allow kafka-cluster:WriteDataIdempotently on the cluster"
        found.add("failure", "producer", detail, fix)
    else:
        found.add("ok", "producer", "an idempotent producer can start")
    finally:
        await best_effort("stop the Kafka producer", producer.stop())


async def _check_types(found: Findings, reader: AIOKafkaConsumer, settings: Settings, consumer: Consumer) -> None:
    try:
        lines = await describe_undeclared_types(reader, settings.topic_prefix, consumer)
    except KafkaError as error:
        found.add("unchecked", "types", f"could not sample its topics: {type(error).__name__}")
        return
    for line in lines:
        found.add("warning", "types", line, UNDECLARED_TYPES_FIX)
    if not lines:
        found.add("ok", "types", "every type in a sample of its topics has a listener or is ignored")


async def _version(found: Findings, admin: AIOKafkaAdminClient) -> None:
    answer = await admin._send_request(ApiVersionRequest())
    recent = any(key == _DESCRIBE_CLUSTER for key, *_ in answer.api_versions)
    found.expect(
        "version",
        recent,
        "Kafka 2.8 or later" if recent else "older than Kafka 2.8, or not Apache's",
        risk="the relay may need a further ACL",
        fix="Upgrade, or allow IdempotentWrite on the cluster",
        otherwise="warning",
    )


def _replicas(found: Findings, partitions: list[dict[str, Any]], brokers: int) -> int:
    behind = sum(len(each["isr"]) < len(each["replicas"]) or each["leader"] < 0 for each in partitions)
    found.expect(
        "topic",
        not behind,
        f"{len(partitions)} partitions",
        risk=f"{behind} lack a leader or a replica",
        fix="Bring the missing broker back",
        otherwise="warning",
    )
    replicas = min(len(each["replicas"]) for each in partitions)
    found.expect(
        "replication",
        replicas >= MAX_REPLICAS,
        f"{replicas} replica(s) on {brokers} broker(s)",
        risk="losing a broker can lose acknowledged messages, or stop writes",
        fix=f"Keep {MAX_REPLICAS} replicas, on as many brokers (kafka-reassign-partitions)",
        # A lone broker is a development setup, and has no better choice.
        otherwise="failure" if replicas == 1 < brokers else "warning",
    )
    return replicas


async def _configs(found: Findings, admin: AIOKafkaAdminClient, topic: str, replicas: int) -> None:
    (answer,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    ((code, _, _, _, entries),) = answer.resources
    config = {name: value for name, value, *_ in entries}
    if code:
        why = "no right" if for_code(code) is TopicAuthorizationFailedError else f"{for_code(code).__name__} trying"
        unread = "min.insync.replicas, unclean elections, compaction, retention and message size"
        found.add("unchecked", "configs", f"{why} to read {unread}", "Allow DescribeConfigs on the topic")
        return

    largest = MAX_MESSAGE_BYTES + _BATCH_OVERHEAD_BYTES

    def expect(name: str, expected: object, risk: str, otherwise: Level = "failure") -> None:
        if (value := config.get(name)) is None:
            found.add("unchecked", name, "the broker does not tell", "Ask its provider")
        else:
            is_safe = int(value) >= largest if name == "max.message.bytes" else is_config_safe(name, value, replicas)
            fix = f"Set {name}={expected} on the topic"
            found.expect(name, is_safe, f"{name} is {value}", risk=risk, fix=fix, otherwise=otherwise)

    if replicas > 1:
        expect("min.insync.replicas", 2, "one disk may be all that holds an acknowledged message")
    expect("unclean.leader.election.enable", "false", "a replica that lacks messages can take over")
    expect("cleanup.policy", "delete", "a key's later operation erases an earlier one, read or not")
    expires = "messages can expire before a stopped consumer is back"
    expect("retention.ms", f"{MIN_RETENTION_MS} or more", expires, "warning")
    expect("retention.bytes", -1, expires, "warning")
    refused = "a message that `enqueue` accepted can be refused, and is parked"
    expect("max.message.bytes", f"{largest} or more", refused, "warning")


def _partition_count(found: Findings, now: int, known: int) -> None:
    found.expect(
        "partitions",
        now >= known,
        f"it has {now} partitions, and consumers have read {known}",
        risk="the topic was recreated, so unread messages may be lost",
        fix="Raise its partition count to the former one, then run `counterfoil seek`",
    )


async def _placement(found: Findings, reader: AIOKafkaConsumer, topic: str, count: int) -> None:
    """Only records with an order header keep their key's order when they are in different partitions."""
    numbers = list(range(count))
    partitions = with_leader(reader, (TopicPartition(topic, number) for number in numbers))
    moved = False
    try:
        for partition, held in (await offset_ranges(reader, partitions)).items():
            if held:
                records = await sample_records(reader, partition, held[:_SAMPLED_RECORDS])
                keys = [
                    record.key
                    for record in records
                    if record.key is not None and ORDER_HEADER not in dict(record.headers)
                ]
                moved |= any(DefaultPartitioner()(key, numbers, numbers) != partition.partition for key in keys)
    except TopicAuthorizationFailedError:
        found.add("failure", "read", "we have no right to read it", _ASK_FOR_ACLS)
    except KafkaError as error:
        found.add("unchecked", "placement", f"could not read its oldest messages: {type(error).__name__}")
    else:
        found.expect(
            "placement",
            not moved,
            f"{'not all' if moved else 'all'} of the oldest keys without an order header are in their partition",
            risk="the partition count changed, or a producer partitions otherwise, so a replay may reorder a key",
            fix="Keep the count fixed, and have every producer use murmur2",
            otherwise="warning",
        )
