"""The relay's half of G2 across topics, and outbox rows that `enqueue` would not write."""

import re
from operator import itemgetter
from unittest.mock import AsyncMock

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import NewTopic

from counterfoil.contracts.ordering import ORDER_HEADER, parse_order_header
from counterfoil.outbox import Relay, producers, sender
from counterfoil.runtime import ensure_topics, open_admin, tracing
from tests.support.kafka import data, event, header, partitions_of, publish, read_topic
from tests.support.ordering import make_history, raise_partition_count
from tests.support.sending import commit, drain, orders, sent
from tests.support.shop import rows
from tests.support.waiting import eventually

TOPICS = ["orders", "cancellations"]
TRANSACTION_STAGE_COUNT = sender.MAX_SEQUENTIAL_STAGES + 4


async def read_committed_numbers(settings, topics=TOPICS):
    """Return the numbers of the relay's committed records, sorted by the sequence in their order headers."""
    partitions = [partition for topic in topics for partition in await partitions_of(settings, topic)]
    options = {"bootstrap_servers": settings.kafka_bootstrap, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
    async with AIOKafkaConsumer(**options) as reader:
        reader.assign(partitions)
        ends = await reader.end_offsets(partitions)
    stamped = []
    async with AIOKafkaConsumer(**options, isolation_level="read_committed") as reader:
        reader.assign(partitions)

        async def is_at_end():
            for records in (await reader.getmany(timeout_ms=50)).values():
                for record in records:
                    if value := dict(record.headers).get(ORDER_HEADER):
                        stamped.append((parse_order_header(value)[1], data(record)["number"]))
            return all([await reader.position(partition) >= end for partition, end in ends.items()])

        await eventually(is_at_end, "the end of the topics")
    return [number for _, number in sorted(stamped, key=itemgetter(0))]


@pytest.mark.usefixtures("topic")
async def test_sequence_rises_after_takeover_although_clock_is_behind_stored_epoch(engine, settings):
    for number in range(3):
        await commit(engine, orders("a", number))
        relay = Relay(engine, settings.model_copy(update={"lease_s": 60}))
        await drain(relay)
        await relay.close()
        if number == 0:
            await rows(engine, "UPDATE counterfoil.outbox_state SET epoch = epoch + 100000")
    values = [header(record, ORDER_HEADER) for record in await read_topic(settings, "orders", 3)]
    assert all(re.fullmatch(rf"[0-9a-f]{{12}}\.0\.{settings.partitions}:[0-9a-f]+", value) for value in values)
    routings, sequences = zip(*(parse_order_header(value.encode()) for value in values), strict=True)
    assert len(set(routings)) == 1
    assert sequences[0] < sequences[1] < sequences[2]


async def test_key_that_alternates_between_topics_is_sent_in_transactions(engine, settings, relay, caplog):
    await ensure_topics(settings, TOPICS)
    for first_number in range(0, 3000, 1000):
        await commit(engine, make_history("a", range(first_number, first_number + 1000)))
        await drain(relay)
    assert await read_committed_numbers(settings) == list(range(3000))
    assert "Kafka transaction" not in caplog.text
    # Each commit marker takes an offset.
    assert (await read_topic(settings, "orders"))[-1].offset == 1500 - 1 + 2


async def test_transaction_is_aborted_if_another_producer_writes_meanwhile(
    engine, settings, relay, monkeypatch, caplog
):
    await ensure_topics(settings, TOPICS)
    fetch_high_watermarks = producers.fetch_high_watermarks

    async def fetch_then_publish(client, partitions):
        watermarks = await fetch_high_watermarks(client, partitions)
        await publish(settings, "orders", event("order", "third-party", {}, key="a"))
        return watermarks

    monkeypatch.setattr(producers, "fetch_high_watermarks", fetch_then_publish)
    await commit(engine, make_history("a", range(TRANSACTION_STAGE_COUNT)))
    await drain(relay)
    assert "another producer wrote" in caplog.text
    assert await read_committed_numbers(settings) == list(range(TRANSACTION_STAGE_COUNT))


async def test_relay_that_fails_before_commit_leaves_no_partial_transaction(engine, settings, relay, monkeypatch):
    await ensure_topics(settings, TOPICS)
    await commit(engine, make_history("a", range(TRANSACTION_STAGE_COUNT)))
    with monkeypatch.context() as patches:
        patches.setattr(AIOKafkaProducer, "commit_transaction", AsyncMock(side_effect=MemoryError))
        with pytest.raises(MemoryError) as failure:
            await drain(relay)
    await relay.recover(failure.value)
    await drain(relay)
    assert await read_committed_numbers(settings) == list(range(TRANSACTION_STAGE_COUNT))


@pytest.mark.usefixtures("topic")
async def test_partition_increase_before_first_send_is_counted(engine, settings, relay):
    await drain(relay)
    await relay.close()
    await raise_partition_count(settings, "orders", 16)
    await commit(engine, orders("a", 1))
    await drain(relay)
    (record,) = await read_topic(settings, "orders", 1)
    assert parse_order_header(header(record, ORDER_HEADER).encode())[0][1:] == (1, 16)


@pytest.mark.parametrize("follower_count", [1, TRANSACTION_STAGE_COUNT], ids=["stages", "transaction"])
async def test_rejected_record_holds_back_its_key_in_other_topics(engine, settings, relay, follower_count):
    async with open_admin(settings) as admin:
        configs = {"max.message.bytes": "20000"}
        await admin.create_topics([NewTopic(settings.topic_prefix + "orders", 1, 1, topic_configs=configs)])
    await ensure_topics(settings, TOPICS)
    followers = make_history("a", range(1, follower_count + 1))
    await commit(engine, [*orders("a", 0, note="x" * 30_000), *followers, *make_history("b", [101])])
    await drain(relay)
    await commit(engine, make_history("a", [99]))
    await drain(relay)
    assert await read_committed_numbers(settings) == [101]


@pytest.mark.usefixtures("topic")
async def test_missing_topic_holds_back_only_its_own_records(engine, settings, relay):
    for numbers in (range(4), range(4, 8)):
        await commit(engine, make_history("a", numbers))
        await drain(relay)
    assert await sent(settings) == {"a": [0, 2, 4, 6]}
    await ensure_topics(settings, TOPICS)
    await wait_until_nothing_is_parked(engine, relay)
    assert await read_committed_numbers(settings, ["cancellations"]) == [1, 3, 5, 7]


async def test_stages_after_timeout_are_parked_and_sent_in_order(engine, settings, relay, monkeypatch):
    monkeypatch.setattr(sender, "STAGES_TIMEOUT_S", 0)
    await ensure_topics(settings, TOPICS)
    await commit(engine, make_history("a", range(3)))
    await relay.step()
    assert await rows(engine, "SELECT count(*) FROM counterfoil.parked") == [(2,)]
    await wait_until_nothing_is_parked(engine, relay)
    assert await read_committed_numbers(settings) == [0, 1, 2]


async def wait_until_nothing_is_parked(engine, relay):
    async def step_and_check():
        await relay.step()
        return not await rows(engine, "SELECT FROM counterfoil.parked")

    await eventually(step_and_check, "an empty parked table")


@pytest.mark.usefixtures("topic")
@pytest.mark.parametrize("enqueued_at", ["infinity", "-infinity", "294276-12-31", "4713-01-01 BC"])
async def test_extreme_enqueued_at_does_not_stop_relay(engine, settings, relay, enqueued_at):
    await commit(engine, orders("undelayed", 0) + orders("delayed", 0))
    await rows(engine, f"UPDATE counterfoil.outbox SET enqueued_at = '{enqueued_at}', delayed = key = 'delayed'")
    await commit(engine, orders("later", 1))
    await drain(relay)
    is_due = enqueued_at in ("-infinity", "4713-01-01 BC")
    assert await sent(settings) == {"undelayed": [0], "later": [1]} | ({"delayed": [0]} if is_due else {})


@pytest.mark.usefixtures("topic")
async def test_malformed_rows_are_parked_and_retried_without_stopping_relay(
    engine, settings, relay, monkeypatch, caplog
):
    monkeypatch.setattr(tracing, "is_on", lambda: True)
    insert = "INSERT INTO counterfoil.outbox (topic, key, data, attributes) VALUES ($1, $2, $3, $4)"
    malformed_rows = [
        ("", None, None, b""),
        ("not a topic\n", b"", b"", b"\x00\xff\n" * 12),
        ("t" * 100_000, b"\x00" * 10_000, None, b"x" * 10_000 + b"\n\x00" * 5),
        ("orders", b"large", b"x" * 1_045_000, b"\xff\n" * 7 + f"00-{1:032}-{1:016}-01\n".encode() + b"\xff"),
    ]
    for row in malformed_rows:
        await rows(engine, insert, *row)
    await commit(engine, orders("later", 1))
    await drain(relay)

    async def is_retried():
        await relay.step()
        return await rows(engine, "SELECT FROM counterfoil.parked WHERE attempts > 1")

    await eventually(is_retried, "a retry of the parked rows")
    assert await sent(settings) == {"later": [1]}
    assert await rows(engine, "SELECT count(*) FROM counterfoil.parked") == [(len(malformed_rows),)]
    assert max(len(message) for message in caplog.messages) < 1000
