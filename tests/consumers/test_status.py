"""What `status` reports about stalled workers and expiring records."""

import asyncio
import time

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from counterfoil.consumers import Consumer, Policy, running
from counterfoil.consumers.admin import Selection, find_stalls, pause, retry_dead_letters, status
from counterfoil.consumers.effects import Desk
from counterfoil.consumers.pipeline import processor
from counterfoil.consumers.store.providers import register_provider_types
from counterfoil.outbox.parking import Parking
from counterfoil.runtime import open_admin
from counterfoil.system import migrate
from tests.support.kafka import event, publish
from tests.support.processes import command
from tests.support.sending import commit, orders
from tests.support.shop import Order, billing, deliver, numbered, order, rows
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")


async def list_stalled_workers(engine, settings, timeout_s=0.3):
    return [stall.worker for stall in await find_stalls(engine, settings, await status(engine, settings), timeout_s)]


async def set_topic_configs(settings, configs):
    resource = ConfigResource(ConfigResourceType.TOPIC, settings.topic_prefix + "orders", configs)
    async with open_admin(settings) as admin:
        await admin.alter_configs([resource])


async def test_each_worker_that_is_down_is_stalled_only_while_it_has_work(engine, settings):
    await deliver(engine, settings, billing, event("order", "b-1", b"{", key="b"))
    assert await list_stalled_workers(engine, settings) == []
    await retry_dead_letters(engine, Selection())
    await publish(settings, "orders", *numbered(0))
    await commit(engine, orders("c", 1))
    assert await list_stalled_workers(engine, settings) == ["relay", "billing retries", "billing"]
    await pause(engine, "billing")
    assert await list_stalled_workers(engine, settings) == ["relay"]


async def test_effects_are_stalled_unless_their_provider_has_call_in_progress(engine, settings):
    await rows(
        engine,
        "INSERT INTO counterfoil.effects"
        " (id, tenant, type, operation, data, fingerprint, deadline_s, remembers_s, max_sends, first_retry_s, overseer)"
        " SELECT gen_random_uuid(), 'acme', type, 'k', '{}', '', 600, 0, 1, 1, '' FROM unnest('{a,b,c}'::text[]) type",
    )
    await register_provider_types(engine, "bank", ["a", "b"])
    assert await list_stalled_workers(engine, settings) == ["bank effects", "c effects"]
    assert await Desk(engine, lease_s=600).claim(["a"], 1, "worker")
    assert await list_stalled_workers(engine, settings) == ["c effects"]


async def test_busy_consumer_is_not_stalled_by_slow_listener_or_by_partition_that_waits_its_turn(engine, settings):
    consumer, is_called, permits = Consumer("billing"), asyncio.Event(), asyncio.Semaphore(0)

    @consumer.listener
    async def wait_for_permit(order: Order) -> None:
        is_called.set()
        await permits.acquire()

    await publish(settings, "orders", *numbered(0, 1), order("b", 1, partition=1))
    async with running(consumer, settings=settings):
        await is_called.wait()
        watch = asyncio.create_task(list_stalled_workers(engine, settings, timeout_s=0.1))
        # The call has to outlast the watch's timeout and the transaction's time limit.
        finished, _ = await asyncio.wait([watch], timeout=2)
        permits.release()
        stalled_workers = await watch
        permits.release(), permits.release()
    assert not finished and stalled_workers == []


@pytest.mark.parametrize("fault", ["hang", "crash_loop"])
async def test_running_workers_that_never_commit_are_stalled(engine, settings, monkeypatch, fault):
    consumer, reached_faults, is_finished = Consumer("billing"), set(), asyncio.Event()

    @consumer.listener(policy=Policy(deadline_s=1))
    async def accept_order(order: Order) -> None:
        pass

    def inject_fault(owner, name):
        async def hang_or_raise(*_):
            reached_faults.add(name)
            if fault == "hang":
                await is_finished.wait()
            raise ConnectionResetError

        monkeypatch.setattr(owner, name, hang_or_raise)

    async def have_both_failed():
        return len(reached_faults) == 2

    inject_fault(processor, "_commit")
    inject_fault(Parking, "send_or_park")
    await publish(settings, "orders", *numbered(0))
    await commit(engine, orders("c", 1))
    async with running(consumer, settings=settings):
        await eventually(have_both_failed)
        stalled_workers = await list_stalled_workers(engine, settings)
        is_finished.set()
    assert stalled_workers == ["relay", "billing"]


@pytest.mark.parametrize("is_delayed", [False, True])
async def test_status_reads_outbox_row_with_infinite_time(engine, settings, is_delayed):
    await commit(engine, orders("c", 1))
    await rows(engine, "UPDATE counterfoil.outbox SET enqueued_at = '-infinity', delayed = $1", is_delayed)
    assert await list_stalled_workers(engine, settings) == ["relay"]


async def test_consumer_that_never_started_has_lag_and_is_stalled(engine, settings):
    await migrate(settings, [billing])
    await publish(settings, "orders", *numbered(0))
    assert await list_stalled_workers(engine, settings) == ["billing"]


async def test_unread_records_are_expiring_only_past_half_of_retention_that_user_set(engine, settings):
    async def count_expiring():
        return sum(entry.expiring for entry in (await status(engine, settings)).partitions)

    async def wait_for_count(expected):
        async def has_count():
            return await count_expiring() in expected

        await eventually(has_count, f"{expected} expiring records")

    await migrate(settings, [billing])
    timestamps_ms = [int(time.time() - age_days * 86_400) * 1000 for age_days in (20, 10, 0)]
    records = [record | {"timestamp_ms": at} for record, at in zip(numbered(0, 1, 2), timestamps_ms, strict=True)]
    await publish(settings, "orders", *records)
    assert await count_expiring() == 0
    await set_topic_configs(settings, {"retention.ms": str(30 * 86_400_000)})
    await wait_for_count([1])
    assert "has not read will expire" in (await command(settings, "status", "--stall-timeout", "0")).stderr
    await set_topic_configs(settings, {"retention.ms": "-1", "retention.bytes": "300"})
    await wait_for_count([2, 3])
