"""G6: a bad message holds up its own key and nothing else."""

import asyncio
import random

import pytest
from pydantic import SecretStr
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Policy, running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters, list_parked, replay, retry_dead_letters
from counterfoil.contracts import Refusal
from counterfoil.local import LocalPostgres
from counterfoil.runtime import LIBRARY_SCHEMA, open_engine, transaction
from tests.support.kafka import publish, read_topic
from tests.support.shop import (
    Billed,
    Order,
    billing,
    caught_up,
    dead_letters,
    deliver,
    effects,
    move_group,
    order,
    prepare,
    rows,
    write_effect,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")
QUICK = {"first_retry_s": 0.01, "longest_retry_s": 0.02}


def failing(attempts_seen=None, **policy):
    consumer = Consumer("billing")

    @consumer.listener(policy=Policy(**QUICK | policy))
    async def bill(order: Order, session: AsyncSession, delivery: Delivery) -> Billed:
        billed = await write_effect(session, order)
        if order.note == "poison":
            (attempts_seen if attempts_seen is not None else []).append(delivery.attempt)
            raise LookupError(f"secret {order.customer}")
        return billed

    return consumer


async def test_offset_0_fails_offset_1_succeeds_and_a_restart_passes_over_neither(engine, settings):
    await publish(settings, "orders", order("a", 0, "poison", partition=0), order("b", 1, partition=0))
    async with running(failing(first_retry_s=3, longest_retry_s=3), settings=settings):
        await read_topic(settings, "answers", 1)
    assert await effects(engine) == ["b-1"]
    assert [each.offset for each in await list_parked(engine, Selection(), states=["retrying"])] == [0]
    await deliver(engine, settings, billing)
    assert await effects(engine) == ["b-1", "a-0"]


async def test_a_dead_letter_holds_its_tenant_and_key_until_it_is_retried(engine, settings, caplog):
    attempts = []
    poisoned = failing(attempts, attempts=3)
    await deliver(engine, settings, poisoned, order("a", 1, "poison"), order("a", 2), order("a", 7, tenant="other"))
    await deliver(engine, settings, poisoned, order("a", 3), order("a", 1, "poison"), order("b", 1))
    assert (attempts, await effects(engine)) == ([1, 2, 3], ["a-7", "b-1"])
    (letter,) = await dead_letters(engine)
    assert (letter.cause, letter.attempts, letter.behind) == ("LookupError", 3, 2)
    assert "secret a" in letter.detail
    assert "'a-1'" in caplog.text and "secret" not in caplog.text

    assert await retry_dead_letters(engine, Selection(cause="LookupError")) == [letter.id]
    await deliver(engine, settings, billing, order("a", 4))
    assert (await effects(engine))[2:] == ["a-1", "a-2", "a-3", "a-4"]


async def test_parking_claims_the_identity(engine, settings):
    await deliver(engine, settings, failing(attempts=1), order("a", 1, "poison"), order("z", 9, operation="a-1"))
    await deliver(engine, settings, billing, order("y", 9, operation="a-1"))
    assert "y-9" not in await effects(engine)
    assert len(await effects(engine)) + len(await dead_letters(engine)) == 1


async def test_an_error_that_is_never_retried_dies_at_once(engine, settings):
    attempts = []
    await deliver(engine, settings, failing(attempts, never_retry=(LookupError,)), order("a", 1, "poison"))
    assert (attempts, len(await dead_letters(engine))) == ([1], 1)


async def test_a_listener_may_opt_out_of_ordering(engine, settings):
    await deliver(engine, settings, failing(attempts=1, ordered=False), order("a", 1, "poison"), order("a", 2))
    assert (await effects(engine), len(await dead_letters(engine))) == (["a-2"], 1)


async def test_a_dismissed_operation_stays_unapplied_through_replay_and_rewind(engine, settings):
    await deliver(engine, settings, failing(attempts=1), order("a", 1, "poison"), order("a", 2))
    await dismiss_dead_letters(engine, Selection(owner="billing"), "a test order")
    await move_group(settings, 0)
    await deliver(engine, settings, billing, order("a", 3))
    *_, progress = [each async for each in replay(billing, engine, settings, start="beginning")]
    assert (progress.tally.duplicate, await effects(engine)) == (3, ["a-2", "a-3"])
    refusal = Refusal[Order].from_wire((await read_topic(settings, "answers"))[0].value)
    assert (refusal.code, refusal.reason, refusal.request.number) == ("dismissed", "a test order", 1)


async def test_a_dismissal_waits_for_the_partitions_lock(engine, settings):
    await deliver(engine, settings, failing(attempts=1), order("a", 1, "poison"))
    async with transaction(engine) as consumer_at_work:
        await consumer_at_work.execute("SELECT FROM counterfoil.positions FOR UPDATE")
        dismissal = asyncio.create_task(dismiss_dead_letters(engine, Selection(owner="billing"), "no"))
        await eventually(lambda: rows(engine, "SELECT 1 FROM pg_locks WHERE NOT granted"), "it to wait", 10)
    assert len(await dismissal) == 1


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize("takes_list", [False, True], ids=["one", "list"])
async def test_order_holds_while_two_members_retry_random_failures(engine, settings, takes_list, isolation):
    ((database,),) = await rows(engine, "SELECT current_database()")
    await rows(engine, f"ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'")
    chance, consumer = random.Random(1), Consumer("billing")
    failures_left = {(f"c{n % 10}", n): chance.choice([0] * 8 + [1, 3]) for n in range(600)}

    async def bill(order: Order, session: AsyncSession, delivery: Delivery) -> None:
        await write_effect(session, order)
        if delivery.attempt <= failures_left[order.customer, order.number]:
            raise RuntimeError

    async def bill_all(orders: list[Order], session: AsyncSession, deliveries: list[Delivery]) -> None:
        for each, delivery in zip(orders, deliveries, strict=True):
            await bill(each, session, delivery)

    consumer.listener(policy=Policy(**QUICK))(bill_all if takes_list else bill)
    events = [order(customer, number) for customer, number in failures_left]
    async with running(consumer, settings=settings):
        await publish(settings, "orders", *events[:300])
        async with running(consumer, settings=settings, relay=False):
            await publish(settings, "orders", *events[250:])
            await caught_up(engine, settings)
    applied = await effects(engine)
    by_customer = sorted(applied, key=lambda each: each[:2])
    assert by_customer == [f"{customer}-{number}" for customer, number in sorted(failures_left)]


async def test_a_database_outage_longer_than_all_retries_makes_no_dead_letter(settings, tmp_path):
    inside, may_go_on, consumer = asyncio.Event(), asyncio.Event(), Consumer("billing")

    @consumer.listener(policy=Policy(attempts=1, **QUICK))
    async def bill(order: Order, session: AsyncSession) -> Billed:
        if order.number == 70:
            inside.set()
            await may_go_on.wait()
        return await write_effect(session, order)

    with LocalPostgres(tmp_path / "postgres") as postgres:
        settings = settings.model_copy(update={"database_url": SecretStr(postgres.url())})
        async with open_engine(settings) as engine:
            await LIBRARY_SCHEMA.migrate(engine)
            await prepare(engine, settings)
            await publish(settings, "orders", *(order("a", n) for n in range(100)))
            async with running(consumer, settings=settings) as supervisor:
                await inside.wait()
                postgres.kill()
                may_go_on.set()

                async def noticed():
                    return "billing" in supervisor.problems

                await eventually(noticed)
                await asyncio.sleep(2)
                postgres.start()
                await caught_up(engine, settings)
                await supervisor.ready()
            assert await dead_letters(engine) == []
            assert await effects(engine) == [f"a-{n}" for n in range(100)]
