"""`drain` returns neither early nor over a problem."""

import asyncio
from datetime import timedelta

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Policy, running
from counterfoil.consumers.effects import Attempt, Effect, Provider, Receipt, Terms, schedule
from counterfoil.contracts import Message
from counterfoil.outbox import enqueue
from counterfoil.testing import DrainError
from tests.support.shop import Billed, Order, billing, effects, move_group, rows, write_effect
from tests.support.waiting import eventually


class Hop(Effect, type="testing.hop", replies="hops"):
    terms = Terms(deadline_s=0.5, first_retry_s=0.05)

    left: int


class Stray(Message, type="testing.stray"): ...


def hopping():
    """Each hop goes through an effect, the outbox, a topic and a listener."""
    consumer, provider = Consumer("hopper"), Provider("far")

    @consumer.listener
    async def again(receipt: Receipt[Hop], session: AsyncSession) -> None:
        await asyncio.sleep(0.05)
        left = receipt.request.left
        await write_effect(session, Order(customer="hop", number=left))
        if left:
            await schedule(session, Hop(left=left - 1), operation=str(left))

    @provider.call
    async def hop(hop: Hop, attempt: Attempt) -> None:
        await asyncio.sleep(0.05)
        if hop.left < 0:
            raise ConnectionError

    return consumer, provider


async def start(pipeline, left):
    async with pipeline.database.sessions.begin() as session:
        await schedule(session, Hop(left=left), operation="first")


def broken(**policy):
    consumer = Consumer("billing")

    @consumer.listener(policy=Policy(first_retry_s=3600, longest_retry_s=3600, **policy))
    async def bill(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)
        if order.note:
            raise LookupError(order.note)

    return consumer


async def test_it_waits_for_a_whole_cascade_but_not_for_a_delayed_message(pipeline):
    async with pipeline.running(*hopping()):
        await pipeline.drain()
        async with pipeline.database.sessions.begin() as session:
            await enqueue(session, Stray(), after=timedelta(days=1))
        await start(pipeline, 5)
        await pipeline.drain()
        assert await effects(pipeline.database.engine) == [f"hop-{left}" for left in range(5, -1, -1)]


async def test_it_skips_back_off_unless_told_and_raises_a_dead_letters_cause_after_the_rest(pipeline):
    async with pipeline.running(broken(attempts=3)):
        await pipeline.send(Order(customer="a", number=1, note="no such street"), operation="k")
        await pipeline.drain(retries=False)
        await pipeline.send(Order(customer="b", number=1))
        with pytest.raises(DrainError, match=r"billing: order 'k' is a dead letter after attempt 3: .*no such street"):
            await pipeline.drain()
        assert await effects(pipeline.database.engine) == ["b-1"]


async def test_it_names_a_held_effect_and_a_missing_topic(pipeline):
    async with pipeline.running(*hopping()):
        await start(pipeline, -1)
        await pipeline.send(Stray())
        with pytest.raises(DrainError, match=r"(?s)stuck.*topics=\['testing.stray'\].*testing.hop 'first' is held"):
            await pipeline.drain()


async def test_it_names_a_stopped_partition_and_refuses_to_run_after_the_block(pipeline):
    async with pipeline.running(billing):
        await pipeline.drain()
    with pytest.raises(DrainError, match="nothing is running"):
        await pipeline.drain()
    await move_group(pipeline.settings, 7)
    async with pipeline.running(billing):
        with pytest.raises(DrainError, match=r"(?s)stuck.*billing stopped reading orders\[0\]: .* at offset 7"):
            await pipeline.drain()


async def test_at_its_deadline_it_names_what_still_moves(pipeline):
    await pipeline.expect(billing)
    await pipeline.send(Order(customer="a", number=1))
    with pytest.raises(DrainError, match=r"(?s)after 2 s.*outbox has 1 unsent.*billing has not started on orders"):
        await pipeline.drain(deadline_s=2)


async def test_it_names_a_consumer_that_runs_unexpected_but_not_one_that_was_delivered_to(pipeline):
    await pipeline.expect(topics=billing.all_topics)
    assert (await pipeline.database.deliver(hopping()[0], Stray())).cause == "no_listener"
    async with running(billing):
        await eventually(
            lambda: rows(pipeline.database.engine, "SELECT FROM counterfoil.positions WHERE partition = 0")
        )
        with pytest.raises(DrainError, match=r"stuck\n- billing has run.*expect\(\) too$"):
            await pipeline.drain()


async def test_a_direct_delivery_and_a_running_pipeline_share_one_inbox(pipeline):
    message = Order(customer="a", number=1)
    async with pipeline.running(billing):
        outcome = await pipeline.database.deliver(billing, message, operation="k")
        await pipeline.send(message, operation="k")
        await pipeline.drain()
    assert outcome.messages == [Billed(customer="a", number=1)]
    assert await effects(pipeline.database.engine) == ["a-1"]
