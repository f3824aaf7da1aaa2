"""A paused consumer applies nothing and loses nothing."""

from datetime import timedelta

import pytest

from counterfoil.consumers import running
from counterfoil.consumers.admin import AdminError, Selection, deliveries, pause, resume, retry_dead_letters
from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.workers.live import LiveWorker
from counterfoil.consumers.workers.retention import RetentionWorker
from counterfoil.consumers.workers.retry import RetryWorker
from tests.support.kafka import publish
from tests.support.shop import billing, caught_up, deliver, effects, numbered, order, rows
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")


async def test_messages_wait_from_the_moment_of_a_pause_and_are_then_applied_once_in_order(engine, settings):
    reader = LiveWorker(Processor(billing, engine, settings))

    async def steps_until(wanted):
        await reader.step()
        return await effects(engine) == wanted

    try:
        await publish(settings, "orders", *numbered(0))
        await eventually(lambda: steps_until(["a-0"]))
        assert [await pause(engine, "billing"), await pause(engine, "billing")] == [True, False]
        await publish(settings, "orders", *numbered(1, 2))
        for _ in range(8):
            assert await steps_until(["a-0"])
        assert await resume(engine, "billing")
        await eventually(lambda: steps_until(["a-0", "a-1", "a-2"]))
    finally:
        await reader.close()
    assert await rows(engine, "TABLE counterfoil.duplicates") == []


async def test_a_pause_holds_retries_too(engine, settings):
    await deliver(engine, settings, billing, order("a", 0))
    await rows(engine, "ALTER TABLE effects ADD CONSTRAINT only_zero CHECK (number = 0)")
    await publish(settings, "orders", order("a", 1))
    async with running(billing, settings=settings):
        await eventually(lambda: rows(engine, "SELECT true FROM counterfoil.parked"))
        await pause(engine, "billing")
    await rows(engine, "ALTER TABLE effects DROP CONSTRAINT only_zero")
    await rows(engine, "UPDATE counterfoil.parked SET state = 'dead', due_at = NULL")
    assert await retry_dead_letters(engine, Selection())
    assert not await RetryWorker(Processor(billing, engine, settings)).step()
    assert await effects(engine) == ["a-0"]

    await resume(engine, "billing")
    async with running(billing, settings=settings):
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-0", "a-1"]


async def test_a_paused_consumer_forgets_nothing(engine, settings):
    await deliver(engine, settings, billing, order("a", 0))
    await rows(engine, "UPDATE counterfoil.inbox SET handled_at = now() - interval '2 hours'")
    pruner = RetentionWorker(engine, billing, timedelta(hours=1))
    await pause(engine, "billing")
    assert not await pruner.step()
    assert await rows(engine, "SELECT pruned_until FROM counterfoil.consumers") == [(None,)]
    await resume(engine, "billing")
    assert await pruner.step()


async def test_a_misspelt_consumer_is_not_taken_for_paused(engine):
    with pytest.raises(AdminError, match="no consumer called biling"):
        await pause(engine, "biling")


async def test_an_operation_key_finds_its_place_duplicates_and_conflicts(engine, settings):
    changed = order("a", 9, operation="a-1", partition=0)
    await deliver(engine, settings, billing, *numbered(0, 1, 1, 1), changed)
    await deliver(engine, settings, billing, *numbered(1))
    (found,) = await deliveries(engine, "acme", "a-1")
    assert (found.consumer, found.outcome, found.partition, found.offset) == ("billing", "applied", 0, 1)
    assert (found.duplicates, found.conflicts, len(found.receipts)) == (3, 1, 1)
    assert await deliveries(engine, "another", "a-1") == []
