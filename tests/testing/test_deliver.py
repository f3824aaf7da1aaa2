"""Delivery and recording, on PostgreSQL alone."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Policy
from counterfoil.consumers.effects import Effect, schedule
from counterfoil.contracts import Conflict, CounterfoilError, Message, Refusal, Tombstone
from counterfoil.outbox import enqueue
from tests.support.shop import Billed, Order, billing, effects, order

ORDER = Order(customer="a", number=1)


class Packed(Message, type="testing.packed", key="customer"):
    customer: str


class Forgotten(Tombstone, type="testing.forgotten", key="customer"):
    customer: str


class Post(Effect, type="testing.post"):
    customer: str


shipping = Consumer("shipping")


@shipping.listener(policy=Policy(never_retry=(LookupError,)))
async def ship(order: Order, session: AsyncSession) -> Billed:
    await session.execute(text("SET LOCAL application_name = 'as a tracer would'"))
    await enqueue(session, Packed(customer=order.customer))
    await schedule(session, Post(customer=order.customer), operation=order.customer)
    if order.note:
        raise LookupError(order.note)
    return Billed(customer=order.customer, number=order.number)


async def test_an_outcome_has_what_was_enqueued_returned_and_scheduled_and_a_duplicate_only_the_receipt(database):
    first, again = await database.deliver_twice(shipping, ORDER, operation="k", tenant="acme")
    assert (first.kind, again.kind) == ("applied", "duplicate")
    assert first.messages == [Packed(customer="a"), Billed(customer="a", number=1)]
    assert first.effects == [Post(customer="a")]
    assert again.entries == first.entries[-1:]
    assert [(each.tenant, each.topic, each.in_reply_to) for each in again.entries] == [("acme", "answers", "k")]


async def test_refusals_and_conflicts_come_as_their_notices(database):
    refusable = Order(customer="a", number=1, note="refuse")
    refused = await database.deliver(billing, refusable, operation="k")
    conflict = await database.deliver(billing, ORDER, operation="k")
    assert (refused.kind, conflict.kind) == ("refused", "conflict")
    assert refused.messages == [Refusal[Order](code="no_credit", reason="no credit", request=refusable)]
    assert [(type(each), each.request) for each in conflict.messages] == [(Conflict[Order], ORDER)]
    assert await effects(database.engine) == []


async def test_a_failure_gives_its_cause_writes_nothing_and_holds_its_key(database):
    failed = await database.deliver(shipping, Order(customer="a", number=1, note="no such street"))
    assert (failed.kind, failed.cause, failed.will_retry, failed.entries) == ("failed", "LookupError", False, [])
    assert "no such street" in failed.detail
    assert (await database.deliver(shipping, ORDER)).kind == "waiting"
    assert (await database.deliver(billing, Order(customer="a", number=1, note="fail once"))).will_retry


async def test_raw_records_are_applied_parked_or_unreadable(database):
    theirs = order("a", 1)
    assert (
        await database.deliver_record(billing, "orders", theirs["value"], headers=theirs["headers"])
    ).kind == "applied"
    assert (await database.deliver_record(billing, "orders", b"{")).cause == "unreadable"
    assert (await database.deliver(billing, Packed(customer="a"))).cause == "no_listener"


async def test_a_tombstone_is_delivered_and_read_back_within_the_lifespan(database):
    steps = []

    @asynccontextmanager
    async def lifespan():
        steps.append("enter")
        yield
        steps.append("leave")

    echo = Consumer("echo", lifespan=lifespan)

    @echo.listener
    async def forget(forgotten: Forgotten) -> Forgotten:
        steps.append("listen")
        return Forgotten(customer=forgotten.customer * 2)

    assert (await database.deliver(echo, Forgotten(customer="a"))).messages == [Forgotten(customer="aa")]
    assert steps == ["enter", "listen", "leave"]


async def test_deliveries_side_by_side_each_get_their_own_messages(database):
    outcomes = await asyncio.gather(*(database.deliver(billing, Order(customer="a", number=n)) for n in range(4)))
    assert [outcome.messages for outcome in outcomes] == [[Billed(customer="a", number=n)] for n in range(4)]


async def test_a_recording_holds_what_committed_during_it(database):
    async with database.sessions() as early, database.sessions() as before:
        await early.begin()
        await enqueue(early, Packed(customer="committed inside"))
        async with before.begin():
            await enqueue(before, Packed(customer="committed before"))
        with database.recording() as written:
            await early.commit()
            with suppress(ZeroDivisionError):
                async with database.sessions.begin() as session:
                    await enqueue(session, Packed(customer="rolled back"))
                    raise ZeroDivisionError
            with pytest.raises(CounterfoilError, match="only after"):
                _ = written.messages
    assert written.messages == [Packed(customer="committed inside")]


def test_a_sync_test_records_too(database):
    engine = create_engine(database.url.replace("://", "+psycopg://"), poolclass=NullPool)
    with database.recording() as written, engine.begin() as connection:
        enqueue(connection, Packed(customer="a"), operation="k", after=timedelta(days=1))
    assert [(each.operation, each.key, bool(each.due_at)) for each in written.entries] == [("k", b"a", True)]


async def test_two_classes_of_one_type_are_not_chosen_between(database):
    class Old(Message, type="testing.twice"): ...

    class New(Message, type="testing.twice"): ...

    with database.recording() as written:
        async with database.sessions.begin() as session:
            await enqueue(session, Old())
    with pytest.raises(CounterfoilError, match=r"New, .*Old: ask with \.of"):
        _ = written.messages
    assert written.of(New) == [New()]
