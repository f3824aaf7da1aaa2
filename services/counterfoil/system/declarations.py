"""Finds the declarations that a consumer lacks, for `migrate` and `doctor`."""

import asyncio
from contextlib import suppress

from aiokafka import AIOKafkaConsumer

from counterfoil.consumers import Consumer
from counterfoil.consumers.admin.sampling import sample_records
from counterfoil.consumers.pipeline.decode import find_undeclared_types
from counterfoil.runtime import offset_ranges, redact_text
from counterfoil.runtime.kafka import list_partitions, with_leader

SAMPLE_RECORD_COUNT = 500
SAMPLE_TIMEOUT_S = 20
_MAX_TYPES_SHOWN = 20

UNDECLARED_TYPES_FIX = 'Add a listener, or declare Consumer(ignores=[...]) or ignores="others"'


async def describe_undeclared_types(reader: AIOKafkaConsumer, topic_prefix: str, consumer: Consumer) -> list[str]:
    """Return one line for each topic in whose sample `consumer` would park a type for lack of a listener.

    The sample is the oldest and newest `SAMPLE_RECORD_COUNT` records of each partition, within `SAMPLE_TIMEOUT_S`.
    """
    if consumer.ignores_others:
        return []
    partitions = list_partitions(reader, [topic_prefix + topic for topic in consumer.topics])
    ranges = await offset_ranges(reader, with_leader(reader, partitions))
    types_by_topic: dict[str, set[str]] = {}
    with suppress(TimeoutError):
        async with asyncio.timeout(SAMPLE_TIMEOUT_S):
            # By partition number, so that a timeout leaves no topic without a sample.
            for partition in sorted(ranges, key=lambda partition: partition.partition):
                oldest, later = ranges[partition][:SAMPLE_RECORD_COUNT], ranges[partition][SAMPLE_RECORD_COUNT:]
                for offsets in (oldest, later[-SAMPLE_RECORD_COUNT:]):
                    records = await sample_records(reader, partition, offsets)
                    for topic, type in find_undeclared_types(consumer, topic_prefix, records):
                        types_by_topic.setdefault(topic, set()).add(type)
    return [
        f"consumer {consumer.name} has no listener for {_format_types(types)} on {topic}, and will park such messages."
        " This is from a sample of the oldest and newest records, so there may be other types"
        for topic, types in sorted(types_by_topic.items())
    ]


def _format_types(types: set[str]) -> str:
    shown = ", ".join(repr(redact_text(type)) for type in sorted(types)[:_MAX_TYPES_SHOWN])
    return shown if len(types) <= _MAX_TYPES_SHOWN else f"{shown} and {len(types) - _MAX_TYPES_SHOWN} more"
