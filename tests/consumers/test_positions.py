"""Where a consumer starts, the tripwire, and a client that goes quiet."""

import asyncio
import time
from datetime import UTC, datetime

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.admin import NewPartitions

from counterfoil.consumers import running
from counterfoil.consumers.admin import AdminError, replay, seek, status
from counterfoil.consumers.admin.sampling import sample_records
from counterfoil.consumers.workers import group, live
from counterfoil.runtime import open_admin, open_reader
from tests.support.kafka import partitions_of, publish, read_topic
from tests.support.shop import (
    billing,
    caught_up,
    delete_group,
    deliver,
    effects,
    expire,
    make_topic_again,
    numbered,
    order,
    recorder,
    rows,
    why_stopped,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")


async def lose_all_after_the_first(engine):
    """What restoring an older backup does."""
    await rows(
        engine,
        "WITH effects AS (DELETE FROM effects WHERE number > 0),"
        " inbox AS (DELETE FROM counterfoil.inbox WHERE operation <> 'a-0')"
        " UPDATE counterfoil.positions SET next_offset = 1, high_offset = 1 WHERE partition = 0",
    )


@pytest.mark.parametrize("start", ["now", "time"])
async def test_a_new_consumer_may_start_late_and_keeps_that_start(engine, settings, start):
    await publish(settings, "orders", *numbered(0))
    await asyncio.sleep(0.01)
    late = recorder(start="now" if start == "now" else datetime.now(UTC))
    await deliver(engine, settings, late)
    await deliver(engine, settings, late, *numbered(1))
    assert await effects(engine) == ["a-1"]


async def test_a_restored_database_stops_its_partition_until_a_seek(engine, settings):
    await deliver(engine, settings, billing, *numbered(0, 1, 2))
    await lose_all_after_the_first(engine)
    await publish(settings, "orders", *numbered(3), order("b", 1, partition=1))
    async with running(billing, settings=settings) as supervisor:
        assert "group is at offset 3" in await why_stopped(engine, settings)
        await read_topic(settings, "answers", 4)
        assert await effects(engine) == ["a-0", "b-1"]
        assert "is stopped" in supervisor.problems["billing"]
        (move,) = await seek("billing", engine, settings, "position")
        assert (move.partition, move.to_offset) == (0, 1)
        await caught_up(engine, settings)
        await supervisor.ready()
    assert await effects(engine) == ["a-0", "b-1", "a-1", "a-2", "a-3"]


async def test_a_database_that_falls_back_under_a_running_consumer_stops_it(engine, settings):
    async with running(billing, settings=settings):
        await publish(settings, "orders", *numbered(0, 1, 2))
        await read_topic(settings, "answers", 3)
        await lose_all_after_the_first(engine)
        await publish(settings, "orders", *numbered(3))
        assert await why_stopped(engine, settings)
    assert await effects(engine) == ["a-0"]


async def test_messages_that_expired_unread_stop_the_partition(engine, settings):
    await deliver(engine, settings, billing, *numbered(0))
    await publish(settings, "orders", *numbered(1, 2, 3))
    await expire(settings, below=3)
    async with running(billing, settings=settings):
        assert "offsets 1 to 2 expired" in await why_stopped(engine, settings)
        with pytest.raises(AdminError, match="runs from offset 3 to 4"):
            await seek("billing", engine, settings, "position")
        await seek("billing", engine, settings, "beginning")
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-0", "a-3"]


async def test_a_topic_made_again_stops_the_partition(engine, settings):
    await deliver(engine, settings, billing, *numbered(0, 1))
    await make_topic_again(settings)
    await publish(settings, "orders", *numbered(2))
    async with running(billing, settings=settings):
        assert "recreated" in await why_stopped(engine, settings)
        await seek("billing", engine, settings, "beginning")
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-0", "a-1", "a-2"]


async def get_stop_codes(engine):
    return [code for (code,) in await rows(engine, "SELECT stop_code FROM counterfoil.positions WHERE partition = 0")]


async def test_recreated_topic_that_outgrew_position_is_not_taken_for_expired_group_offsets(engine, settings):
    await deliver(engine, settings, billing, *numbered(0, 1))
    await make_topic_again(settings)
    await publish(settings, "orders", *numbered(2, 3, 4))
    with pytest.raises(AdminError, match="was recreated"):
        await anext(replay(billing, engine, settings))
    async with running(billing, settings=settings):
        await why_stopped(engine, settings)
        assert await get_stop_codes(engine) == ["topic_recreated"]
        with pytest.raises(AdminError, match="passes over 2 unread"):
            await seek("billing", engine, settings, "position")
        await seek("billing", engine, settings, "beginning")
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-0", "a-1", "a-2", "a-3", "a-4"]


async def test_running_consumer_stops_when_topic_id_changes(engine, settings, monkeypatch):
    monkeypatch.setattr(group, "TOPIC_ID_CHECK_INTERVAL_S", 0)
    async with running(billing, settings=settings) as supervisor:
        await supervisor.ready()
        await rows(engine, "UPDATE counterfoil.positions SET topic_id = gen_random_uuid()")
        assert "recreated" in await why_stopped(engine, settings)


async def test_expired_group_offsets_continue_at_position_only_if_topic_id_is_known(engine, settings):
    await deliver(engine, settings, billing, *numbered(0, 1))
    await delete_group(settings)
    await deliver(engine, settings, billing, *numbered(2))
    assert sum(entry.duplicates for entry in (await status(engine, settings)).partitions) == 0
    await delete_group(settings)
    await rows(engine, "UPDATE counterfoil.positions SET topic_id = NULL")
    async with running(billing, settings=settings):
        await why_stopped(engine, settings)
        assert await get_stop_codes(engine) == ["log_unknown"]
        await seek("billing", engine, settings, "position")
    assert await rows(engine, "SELECT high_offset FROM counterfoil.positions WHERE partition = 0") == [(3,)]
    await deliver(engine, settings, billing, *numbered(3))
    assert await effects(engine) == ["a-0", "a-1", "a-2", "a-3"]


async def test_added_partition_shows_lag_and_stops_if_its_records_expire_unread(engine, settings):
    consumer = recorder(start="now")
    await deliver(engine, settings, consumer)
    async with open_admin(settings) as admin:
        await admin.create_partitions({settings.topic_prefix + "orders": NewPartitions(4)})

    async def has_new_partition():
        return len(await partitions_of(settings, "orders")) == 4

    await eventually(has_new_partition)
    await publish(settings, "orders", order("b", 1, partition=3), order("b", 2, partition=3))
    assert [entry.lag for entry in (await status(engine, settings)).partitions] == [0, 0, 0, 2]
    await expire(settings, below=1, partition=3)
    assert [entry.expired for entry in (await status(engine, settings)).partitions] == [0, 0, 0, 1]
    async with running(consumer, settings=settings), open_reader(settings) as reader:
        assert "offsets 0 to 0 expired" in await why_stopped(engine, settings)
        assert await sample_records(reader, (await partitions_of(settings, "orders"))[3], range(1)) == []


async def test_start_now_ignores_record_timestamps(engine, settings):
    consumer = recorder(start="now")
    await publish(settings, "orders", order("a", 0, partition=0) | {"timestamp_ms": int(time.time() + 1800) * 1000})
    async with running(consumer, settings=settings):
        await publish(settings, "orders", order("b", 1, partition=1) | {"timestamp_ms": 1000})
        await caught_up(engine, settings)
    assert await effects(engine) == ["b-1"]


async def test_seeking_past_unread_messages_must_be_asked_for(engine, settings):
    await deliver(engine, settings, billing, *numbered(0))
    await publish(settings, "orders", *numbered(1))
    with pytest.raises(AdminError, match="passes over 1 unread"):
        await seek("billing", engine, settings, "end")
    await seek("billing", engine, settings, "end", skip=True)
    await deliver(engine, settings, billing, *numbered(2))
    assert await effects(engine) == ["a-0", "a-2"]


@pytest.mark.parametrize("trouble", ["silence", "an error that drops records"])
async def test_a_client_gone_wrong_is_rebuilt_and_nothing_is_skipped(engine, settings, monkeypatch, trouble):
    monkeypatch.setattr(live, "STUCK_AFTER_S", 0.3)
    getmany, clients = AIOKafkaConsumer.getmany, []

    async def first_client_fails(client, **options):
        clients.append(client)
        if client is not clients[0]:
            return await getmany(client, **options)
        if trouble == "silence":
            await asyncio.sleep(0.05)
        elif await getmany(client, **options):
            raise RuntimeError("the records collected so far are gone")
        return {}

    monkeypatch.setattr(AIOKafkaConsumer, "getmany", first_client_fails)
    await deliver(engine, settings, billing, *numbered(0, 1))
    assert await effects(engine) == ["a-0", "a-1"]
    assert len(set(clients)) > 1
