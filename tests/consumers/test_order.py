"""G2 across topics and across an increase of the partition count."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.consumers import running
from counterfoil.consumers.admin import pause, rebuild, replay, resume
from counterfoil.consumers.workers import fetch
from counterfoil.contracts import event_time
from counterfoil.outbox import Relay
from counterfoil.runtime import ensure_topics, open_admin
from tests.support.kafka import event, publish
from tests.support.ordering import make_history, make_projection, raise_partition_count, wait_for_numbers
from tests.support.sending import commit, drain
from tests.support.shop import TABLE, caught_up, finish, rows
from tests.support.waiting import eventually

CUSTOMERS = [f"customer-{index}" for index in range(24)]


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"partitions": 6, "lease_s": 60})


@pytest.fixture(autouse=True)
async def create_tables_and_topics(engine, settings, monkeypatch):
    # Small fetches make the merge wait for partitions that are not buffered, as in a long backlog.
    monkeypatch.setattr(fetch, "MAX_RECORDS", 20)
    await rows(engine, TABLE)
    await ensure_topics(settings, ["orders", "cancellations"])


async def send_history(engine, settings, numbers):
    """Send through a new relay, which reads the current partition counts."""
    await commit(engine, make_history(CUSTOMERS, numbers))
    relay = Relay(engine, settings)
    try:
        await drain(relay)
    finally:
        await relay.close()


async def wait_for_members(settings, member_count):
    async with open_admin(settings) as admin:

        async def is_stable():
            (response,) = await admin.describe_consumer_groups([settings.group_prefix + "history"])
            (group,) = response.to_object()["groups"]
            return group["state"] == "Stable" and len(group["members"]) == member_count

        await eventually(is_stable, f"a stable group of {member_count} members")


async def assert_order(engine, numbers):
    expected = {customer: list(numbers) for customer in CUSTOMERS}
    assert await wait_for_numbers(engine, len(CUSTOMERS) * len(numbers)) == expected


async def test_first_start_live_delivery_and_rebuild_keep_order_across_topics(engine, settings):
    await send_history(engine, settings, range(4))
    # These have enough stages to be sent in a Kafka transaction.
    await send_history(engine, settings, range(4, 24))
    async with (
        running(make_projection(concurrency=3), settings=settings),
        running(make_projection(), settings=settings, relay=False),
    ):
        await assert_order(engine, range(24))
        for number in range(24, 30):
            await commit(engine, make_history(CUSTOMERS, [number]))
        await assert_order(engine, range(30))
        await asyncio.gather(
            finish(rebuild(make_projection(), engine, settings)), commit(engine, make_history(CUSTOMERS, range(30, 34)))
        )
        await assert_order(engine, range(34))


async def test_rebuild_and_replay_keep_order_after_listener_for_second_topic_is_added(engine, settings):
    await send_history(engine, settings, range(7))
    async with running(make_projection(reads_cancellations=False), settings=settings):
        await caught_up(engine, settings, "history")
    await finish(rebuild(make_projection(), engine, settings))
    await assert_order(engine, range(7))
    await rows(engine, "TRUNCATE effects, counterfoil.inbox CASCADE")
    await finish(replay(make_projection(), engine, settings))
    await assert_order(engine, range(7))


async def test_rebuild_does_not_read_topic_whose_listener_was_removed(engine, settings):
    await send_history(engine, settings, range(3))
    async with running(make_projection(), settings=settings):
        await assert_order(engine, range(3))
    progress = await finish(rebuild(make_projection(reads_cancellations=False), engine, settings))
    assert progress.tally.parked == 0
    await assert_order(engine, [0, 2])


@pytest.mark.parametrize("step", [2, 1], ids=["one topic", "two topics"])
async def test_partition_increase_keeps_order_in_backlog_of_two_members_and_in_rebuild(engine, settings, step):
    first, second = (make_projection(reads_cancellations=step == 1, concurrency=count) for count in (1, 3))
    async with running(first, settings=settings, relay=False):
        await caught_up(engine, settings, "history")
    await pause(engine, "history")
    await send_history(engine, settings, range(0, 12, step))
    # With an even count, a key would keep its partition's parity, and so its member.
    await raise_partition_count(settings, "orders", 9)
    await send_history(engine, settings, range(12, 16, step))
    await raise_partition_count(settings, "cancellations", 9)
    await send_history(engine, settings, range(16, 20, step))
    async with running(first, settings=settings, relay=False), running(second, settings=settings, relay=False):
        await wait_for_members(settings, 2)
        await resume(engine, "history")
        await assert_order(engine, range(0, 20, step))
    await finish(rebuild(first, engine, settings))
    await assert_order(engine, range(0, 20, step))


async def test_records_without_order_header_are_merged_by_event_time(engine, settings):
    started_at = datetime.now(UTC) - timedelta(hours=1)
    for topic, type, numbers in (("cancellations", "cancellation", (1, 3)), ("orders", "order", (0, 2))):
        events = []
        for number in numbers:
            for customer in CUSTOMERS:
                record = event(type, f"{customer}-{number}", {"customer": customer, "number": number}, key=customer)
                record["headers"].append(("ce_time", event_time(started_at + timedelta(seconds=number)).encode()))
                events.append(record)
        await publish(settings, topic, *events)
    await send_history(engine, settings, range(4, 6))
    async with running(make_projection(), settings=settings):
        await assert_order(engine, range(6))
