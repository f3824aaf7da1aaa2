import asyncio
from datetime import UTC, datetime

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, ListenerError, OutcomeCounts, Policy, Refused, running
from counterfoil.consumers.admin import AdminError, Selection, dismiss_dead_letters, parse_point, rebuild, replay
from counterfoil.contracts import Message
from counterfoil.outbox import enqueue
from tests.support.kafka import publish, read_topic
from tests.support.shop import (
    Billed,
    Order,
    billing,
    caught_up,
    dead_letters,
    deliver,
    effects,
    expire,
    finish,
    order,
    rows,
    write_effect,
)

pytestmark = pytest.mark.usefixtures("shop")

HISTORY = [order("a", 1), order("a", 2, "refuse"), order("a", 1), order("a", 9, operation="a-1"), order("a", 3)]
HISTORY = [each | {"partition": 0} for each in HISTORY]


class Other(Message, type="other", topic="orders"):
    pass


before_orders_mattered = Consumer("billing", ignores=[Order])


@before_orders_mattered.listener
async def other(message: Other) -> None: ...


async def everything(engine):
    tables = ["effects", *(f"counterfoil.{name}" for name in ("inbox", "outbox", "parked", "conflicts", "positions"))]
    return [await rows(engine, f"TABLE {table}") for table in tables]


async def test_a_replay_of_handled_messages_changes_and_emits_nothing_unless_asked(engine, settings):
    await deliver(engine, settings, billing, *HISTORY)
    before = await everything(engine)
    assert (await finish(replay(billing, engine, settings))).tally == OutcomeCounts(duplicate=4, conflicting=1)
    assert await everything(engine) == before

    await finish(replay(billing, engine, settings, resend_receipts=True))
    await deliver(engine, settings, billing)
    answers = [each.value for each in await read_topic(settings, "answers")]
    assert sorted(answers[5:]) == sorted(answers[:5])


async def test_a_dry_run_counts_what_a_replay_then_applies(engine, settings):
    await deliver(engine, settings, before_orders_mattered, *HISTORY)
    before = await everything(engine)
    rehearsed = await finish(replay(billing, engine, settings, dry_run=True))
    assert rehearsed.tally == OutcomeCounts(applied=3, duplicate=1, conflicting=1)
    assert await everything(engine) == before
    assert (await finish(replay(billing, engine, settings))).tally == OutcomeCounts(2, 1, 1, 1)
    assert await effects(engine) == ["a-1", "a-3"]


async def test_a_range_is_by_offsets_or_time_and_ends_at_the_live_position(engine, settings):
    await publish(settings, "orders", *(order("a", n, partition=0) for n in range(4)))
    await asyncio.sleep(0.01)
    middle = datetime.now(UTC)
    await deliver(engine, settings, before_orders_mattered, order("a", 4, partition=0))
    await publish(settings, "orders", order("unread", 5, partition=0))

    await finish(replay(billing, engine, settings, start=parse_point("0:1"), stop=parse_point("orders:0:3")))
    assert await effects(engine) == ["a-1", "a-2"]
    await finish(replay(billing, engine, settings, start=middle))
    assert await effects(engine) == ["a-1", "a-2", "a-4"]
    assert (await finish(replay(billing, engine, settings, stop=middle))).tally == OutcomeCounts(applied=2, duplicate=2)


async def test_an_interrupted_replay_can_be_run_again_beside_the_live_group(engine, settings):
    await deliver(engine, settings, before_orders_mattered, *(order("a", n) for n in range(150)))
    steps = replay(billing, engine, settings)
    async for progress in steps:
        if progress.passed:
            break
    await steps.aclose()
    assert 0 < len(await effects(engine)) < 150
    async with running(billing, settings=settings):
        await asyncio.gather(
            finish(replay(billing, engine, settings)),
            publish(settings, "orders", *(order("a", n) for n in range(100, 200))),
        )
        await caught_up(engine, settings)
    assert sorted(await effects(engine)) == sorted(f"a-{n}" for n in range(200))


async def test_a_range_that_kafka_no_longer_has_is_named(engine, settings):
    await deliver(engine, settings, billing, *HISTORY)
    await expire(settings, below=2)
    for start in ("0:0", "2020-01-01T00:00Z"):
        with pytest.raises(AdminError, match=r"no longer has .*orders\[0\] offsets 0 to 1"):
            await finish(replay(billing, engine, settings, start=parse_point(start)))
    rest = await finish(replay(billing, engine, settings, start="beginning"))
    assert (rest.total, len(rest.no_longer_in_kafka)) == (3, 1)


@pytest.mark.parametrize(("point", "complaint"), [("2027-01-04 09:00", "no time zone"), ("120", "offsets such as")])
def test_an_ambiguous_point_is_not_guessed(point, complaint):
    with pytest.raises(AdminError, match=complaint):
        parse_point(point)


def projection(*, picky=False):
    consumer = Consumer("view", projection=True)

    @consumer.listener(policy=Policy(attempts=1))
    async def project(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)
        if picky and order.note == "refuse":
            raise Refused("no")
        if picky and order.note == "emit":
            await enqueue(session, Billed(customer="a", number=0))

    @consumer.reset
    async def reset(session):
        await session.execute(text("TRUNCATE effects"))

    return consumer


async def test_a_rebuild_repeats_the_projection_but_no_refusal_dismissal_or_conflict(engine, settings):
    await deliver(engine, settings, projection(picky=True), order("winner", 1, operation="raced", partition=2))
    loser = order("loser", 1, operation="raced", partition=0)
    await deliver(engine, settings, projection(picky=True), loser, *HISTORY, order("b", 1, "emit"))
    assert [letter.cause for letter in await dead_letters(engine)] == ["EnqueueError"]
    await dismiss_dead_letters(engine, Selection(owner="view"), "no")
    await rows(engine, "UPDATE effects SET number = -1")

    assert (await finish(rebuild(projection(), engine, settings))).tally == OutcomeCounts(3, 3, 0, 2)
    assert sorted(await effects(engine)) == ["a-1", "a-3", "winner-1"]
    assert await rows(engine, "TABLE counterfoil.outbox") == await read_topic(settings, "answers") == []


async def test_a_live_projection_finishes_a_rebuild_that_was_interrupted(engine, settings):
    async with running(projection(), settings=settings):
        await publish(settings, "orders", *(order("a", n) for n in range(100)))
        await caught_up(engine, settings, "view")
        await rows(engine, "UPDATE effects SET number = -1")
        steps = rebuild(projection(), engine, settings)
        await anext(steps)
        await steps.aclose()
        await publish(settings, "orders", order("a", 100))
        await caught_up(engine, settings, "view")
    assert await effects(engine) == [f"a-{n}" for n in range(101)]


async def test_only_a_projection_whose_history_is_whole_can_be_rebuilt(engine, settings):
    with pytest.raises(AdminError, match="not a projection"):
        await finish(rebuild(billing, engine, settings))
    await deliver(engine, settings, projection(), *HISTORY)
    await expire(settings, below=1)
    with pytest.raises(AdminError, match="Nothing was changed"):
        await finish(rebuild(projection(), engine, settings))
    assert await effects(engine) == ["a-1", "a-2", "a-3"]


def test_a_projection_may_not_declare_that_it_emits():
    async def project(order: Order) -> Billed: ...

    with pytest.raises(ListenerError, match="may not emit"):
        Consumer("view", projection=True).listener(project)
