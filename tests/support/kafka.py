"""Reads and writes topics with plain aiokafka, as a neighbour would. Topic names get the test's prefix."""

import json

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from counterfoil.runtime import open_admin
from tests.support.waiting import eventually


async def partitions_of(settings, topic):
    name = settings.topic_prefix + topic
    async with open_admin(settings) as admin:
        (described,) = await admin.describe_topics([name])
    return sorted(TopicPartition(name, each["partition"]) for each in described["partitions"])


async def read_topic(settings, topic, at_least=0):
    """All the records in a topic, partition by partition, once there are at least so many."""
    partitions = await partitions_of(settings, topic)
    records = []
    async with AIOKafkaConsumer(
        bootstrap_servers=settings.kafka_bootstrap, auto_offset_reset="earliest", fetch_max_wait_ms=20
    ) as reader:
        reader.assign(partitions)

        async def enough():
            for partition, end in (await reader.end_offsets(partitions)).items():
                while await reader.position(partition) < end:
                    records.extend((await reader.getmany(partition, timeout_ms=100)).get(partition, ()))
            return len(records) >= at_least

        await eventually(enough, f"{at_least} records in {topic}")
    return sorted(records, key=lambda record: (record.partition, record.offset))


def header(record, name):
    value = dict(record.headers).get(name)
    return value and value.decode()


def list_message_headers(record):
    """The headers without the relay's order stamp, which differs for each send."""
    return tuple(header for header in record.headers if header[0] != "counterfoil_order")


def data(record):
    return json.loads(record.value)


def event(type, operation, payload, *, key=None, tenant="acme", partition=None):
    """The arguments of one `send`. A dict becomes JSON; bytes and None go as they are."""
    names = {"specversion": "1.0", "id": operation, "source": "test", "type": type}
    names |= {"tenant": tenant, "operation": operation}
    return {
        "value": json.dumps(payload).encode() if isinstance(payload, dict) else payload,
        "key": key.encode() if isinstance(key, str) else key,
        "partition": partition,
        "headers": [(f"ce_{name}", value.encode()) for name, value in names.items()],
    }


async def publish(settings, topic, *events):
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka_bootstrap, enable_idempotence=True) as producer:
        for ack in [await producer.send(settings.topic_prefix + topic, **each) for each in events]:
            await ack
