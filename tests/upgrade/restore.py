"""Loads `fixture/` into empty databases and an empty Kafka cluster."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import asyncpg
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic

from counterfoil.runtime import open_admin

FIXTURE_DIRECTORY = Path(__file__).with_name("fixture")
MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())
DOWNTIME = timedelta(minutes=1)

_TIMESTAMP_LITERAL = re.compile(r"'(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?\+00)'")


async def restore_fixture(settings):
    """Restore both databases and Kafka, with timestamps shifted so that the dump was taken `DOWNTIME` ago."""
    time_shift = datetime.now(UTC) - DOWNTIME - datetime.fromisoformat(MANIFEST["generated_at"])
    await _restore_database(settings.database_url, "main.sql", time_shift)
    await _restore_database(settings.ledger_database_url, "ledger.sql", time_shift)
    await _restore_kafka(settings, time_shift)


async def _restore_database(url, file_name, time_shift):
    dump = (FIXTURE_DIRECTORY / file_name).read_text()
    connection = await asyncpg.connect(url.get_secret_value())
    try:
        await connection.execute(
            _TIMESTAMP_LITERAL.sub(lambda match: f"'{datetime.fromisoformat(match[1]) + time_shift}'", dump)
        )
    finally:
        await connection.close()


async def _restore_kafka(settings, time_shift):
    kafka = json.loads((FIXTURE_DIRECTORY / "kafka.json").read_text())
    options = {"bootstrap_servers": settings.kafka_bootstrap}
    async with open_admin(settings) as admin:
        await admin.create_topics([NewTopic(topic, settings.partitions, 1) for topic in kafka["topics"]])
    async with AIOKafkaProducer(**options, enable_idempotence=True) as producer:
        for topic, records in kafka["topics"].items():
            for record in records:
                metadata = await producer.send_and_wait(
                    topic,
                    record["value"].encode(),
                    key=record["key"] and record["key"].encode(),
                    partition=record["partition"],
                    timestamp_ms=record["timestamp_ms"] + time_shift // timedelta(milliseconds=1),
                    headers=[(name, value.encode()) for name, value in record["headers"].items()],
                )
                assert metadata.offset == record["offset"]
    for group, rows in kafka["group_offsets"].items():
        offsets = {TopicPartition(topic, partition): offset for topic, partition, offset in rows}
        async with AIOKafkaConsumer(**options, group_id=group, enable_auto_commit=False) as consumer:
            consumer.assign(list(offsets))
            await consumer.commit(offsets)
