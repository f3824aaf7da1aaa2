"""A place in a consumer's topics, as an operator names it."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from aiokafka import AIOKafkaConsumer, TopicPartition

from counterfoil.consumers.store.positions import Position
from counterfoil.contracts import CounterfoilError
from counterfoil.runtime.kafka import offset_ranges, offsets_at, with_leader
from counterfoil.runtime.kafka_topic_ids import fetch_topic_ids

Point = Literal["beginning", "end"] | datetime | dict[tuple[str | None, int], int]
"""Offsets are keyed by topic and partition. The topic may be None where the consumer reads only one."""

_OFFSET = re.compile(r"(?:([A-Za-z0-9._-]+):)?(\d{1,9})[:=](\d{1,18})", re.ASCII)


class AdminError(CounterfoilError):
    pass


def parse_point(text: str) -> Point:
    """`beginning`, `end`, `2027-01-04T09:00Z`, or `0:120,1:95` with an optional `topic:` before each."""
    text = text.strip()
    if (word := text.lower()) in ("beginning", "end"):
        return "beginning" if word == "beginning" else "end"
    parts = [_OFFSET.fullmatch(part.strip()) for part in text.split(",")]
    if all(parts):
        return {(part[1], int(part[2])): int(part[3]) for part in parts if part}
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise AdminError(
            f"{text!r} is not `beginning`, `end`, a time such as 2027-01-04T09:00Z, or offsets such as 0:120,1:95"
        ) from None
    if moment.utcoffset() is None:
        raise AdminError(f"{text!r} has no time zone: write it like {moment:%Y-%m-%dT%H:%M:%S}Z, or with +01:00")
    return moment


def label(partition: TopicPartition) -> str:
    return f"{partition.topic}[{partition.partition}]"


async def held_offsets(reader: AIOKafkaConsumer, partitions: list[TopicPartition]) -> dict[TopicPartition, range]:
    if away := set(partitions) - set(with_leader(reader, partitions)):
        raise AdminError(f"Kafka has no leader for {', '.join(map(label, sorted(away)))}; is the topic there?")
    return await offset_ranges(reader, partitions)


async def check_topic_ids(reader: AIOKafkaConsumer, rows: Mapping[TopicPartition, Position]) -> None:
    """Raise `AdminError` if the offsets of one of `rows` refer to a topic that has since been recreated."""
    topic_ids = await fetch_topic_ids(reader, {partition.topic for partition in rows})
    for partition, row in rows.items():
        if row.is_other_topic(topic_ids.get(partition.topic)):
            raise AdminError(
                f"topic {partition.topic} was recreated, so Kafka no longer has the records that were read from it."
                " Run `counterfoil seek` first. Nothing was changed"
            )


async def locate(
    reader: AIOKafkaConsumer, point: Point, held: dict[TopicPartition, range], topic_prefix: str
) -> dict[TopicPartition, int]:
    """The point's offset in each partition. Offsets select only the partitions that they name."""
    if isinstance(point, datetime):
        return await offsets_at(reader, point, held)
    if isinstance(point, str):
        return {partition: each.start if point == "beginning" else each.stop for partition, each in held.items()}
    topics = sorted({partition.topic for partition in held})
    located = {}
    for (topic, number), offset in point.items():
        if topic is None and len(topics) > 1:
            raise AdminError(f"this consumer reads {', '.join(topics)}: write offsets as TOPIC:PARTITION:OFFSET")
        name = topics[0] if topic is None else topic if topic in topics else topic_prefix + topic
        if (partition := TopicPartition(name, number)) not in held:
            raise AdminError(f"this consumer does not read {label(partition)}")
        located[partition] = offset
    return located
