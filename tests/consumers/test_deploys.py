"""A deploy that adds or removes a type, changes a decoder or adds an observer loses and repeats nothing."""

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, ListenerError, Policy, Refused, running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters, replay, seek
from counterfoil.consumers.decoders import CloudEvents, Decoded
from counterfoil.consumers.store import listeners
from counterfoil.contracts import Message
from counterfoil.runtime import transaction
from tests.support.delivery import process_events, retry_parked
from tests.support.kafka import event, publish
from tests.support.shop import (
    Billed,
    Order,
    caught_up,
    dead_letters,
    deliver,
    effects,
    finish,
    numbered,
    order,
    recorder,
    rows,
    write_effect,
)
from tests.support.waiting import eventually


class Cancellation(Message, type="cancellation", topic="orders", key="customer", incidental=["note"]):
    customer: str
    number: int
    note: str = ""


def cancellation(customer, number, note=""):
    payload = {"customer": customer, "number": number, "note": note}
    return event("cancellation", f"{customer}-{number}", payload, key=customer)


def make_new_version(**options):
    consumer = recorder(**options)

    @consumer.listener(policy=Policy(attempts=1))
    async def cancel(message: Cancellation, session: AsyncSession) -> None:
        await write_effect(session, message)

    return consumer


async def test_unknown_type_holds_only_its_key_until_a_process_has_its_listener(counterfoil_database):
    database = counterfoil_database
    events = order("a", 1), cancellation("a", 2), order("a", 3), cancellation("a", 4), order("b", 1)
    await process_events(database, recorder(), *events)
    await retry_parked(database, recorder())
    assert await effects(database.engine) == ["a-1", "b-1"]
    (letter,) = await dead_letters(database.engine)
    assert (letter.type, letter.cause, letter.attempts, letter.behind) == ("cancellation", "no_listener", 0, 2)

    await retry_parked(database, make_new_version())
    assert await effects(database.engine) == ["a-1", "b-1", "a-2", "a-3", "a-4"]
    counts = await process_events(database, make_new_version(), cancellation("a", 2, "sent again"))
    assert counts.duplicate == 1


@pytest.mark.usefixtures("shop")
@pytest.mark.parametrize("ignores", [(), "others"])
async def test_old_and_new_replicas_side_by_side_apply_new_type_in_order(engine, settings, ignores):
    customers = [f"c{index}" for index in range(12)]
    events = [(order, cancellation)[number % 2](customer, number) for number in range(4) for customer in customers]
    async with (
        running(recorder(ignores=ignores), settings=settings) as old,
        running(make_new_version(ignores=ignores), settings=settings) as new,
    ):
        await old.ready()
        await new.ready()
        await publish(settings, "orders", *events)

        async def has_all_effects():
            return len(await effects(engine)) == len(events)

        await eventually(has_all_effects)
    by_customer = sorted(await effects(engine), key=lambda effect: customers.index(effect.partition("-")[0]))
    assert by_customer == [f"{customer}-{number}" for customer in customers for number in range(4)]


@pytest.mark.parametrize("ignores", [[Cancellation], ["cancellation"], "others"])
async def test_declaration_skips_new_and_already_parked_records(counterfoil_database, ignores):
    database = counterfoil_database
    await process_events(database, recorder(), cancellation("a", 1), order("a", 2))
    await retry_parked(database, recorder(ignores=ignores))
    counts = await process_events(database, recorder(ignores=ignores), cancellation("a", 3), order("a", 4))
    assert counts.skipped == 1
    assert await effects(database.engine) == ["a-2", "a-4"]
    assert await rows(database.engine, "SELECT FROM counterfoil.inbox WHERE type = 'cancellation'") == []


async def test_ignored_type_is_parked_only_while_another_process_has_its_listener(counterfoil_database, monkeypatch):
    database, old_version = counterfoil_database, recorder(ignores="others")
    async with transaction(database.engine) as connection:
        await listeners.save_listeners(connection, make_new_version())
    await process_events(database, old_version, cancellation("a", 1), order("a", 2))
    await retry_parked(database, old_version)
    assert await effects(database.engine) == []
    monkeypatch.setattr(listeners, "LISTENER_TTL_S", 0)
    await retry_parked(database, old_version)
    assert await effects(database.engine) == ["a-2"]


async def test_message_that_failed_in_a_removed_listener_is_not_skipped(counterfoil_database):
    database, failing = counterfoil_database, Consumer("billing")

    @failing.listener(policy=Policy(first_retry_s=0.001))
    async def cancel(message: Cancellation) -> None:
        raise KeyError

    await process_events(database, failing, cancellation("a", 1))
    for _ in range(2):
        await retry_parked(database, recorder(ignores="others"))
    assert [(letter.cause, letter.attempts) for letter in await dead_letters(database.engine)] == [("no_listener", 1)]


async def test_library_notices_need_no_declaration_but_similar_types_do(counterfoil_database):
    id = "0123456789abcdef" * 2
    notices = [("refund.refused", f"{id}-refused"), ("refund.conflict", f"{id}-conflict-{id}")]
    notices += [("payout.applied", f"{id}.applied"), ("payout.refused", f"{id}.refused")]
    events = [event(type, operation, {}, key="a") for type, operation in (*notices, ("credit.applied", f"{id}-0"))]
    counts = await process_events(counterfoil_database, recorder(), *events)
    assert (counts.skipped, counts.parked) == (4, 1)


def test_contradictory_or_malformed_ignores_is_an_error():
    with pytest.raises(ListenerError, match="has a listener for order, which is in ignores"):
        recorder(ignores=[Order]).check()
    with pytest.raises(ListenerError, match="ignores must be a list"):
        Consumer("billing", ignores="cancellation")


@pytest.mark.usefixtures("shop")
async def test_rewind_after_decoder_change_applies_nothing_but_replay_may(engine, settings):
    def decode_with_new_keys(record):
        decoded = CloudEvents()(record)
        return Decoded(decoded.type, f"new-{decoded.operation}", decoded.data, decoded.tenant)

    await deliver(engine, settings, recorder(), *numbered(1, 2))
    await seek("billing", engine, settings, "beginning")
    await publish(settings, "orders", *numbered(3))
    async with running(recorder(decoder=decode_with_new_keys), settings=settings):
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-1", "a-2", "a-3"]
    progress = await finish(replay(recorder(decoder=decode_with_new_keys), engine, settings, dry_run=True))
    assert (progress.tally.applied, progress.tally.duplicate) == (2, 1)


def raise_for_note(order):
    if order.note:
        raise Refused("no") if order.note == "refuse" else KeyError()


async def observe_order(order: Order) -> None:
    raise_for_note(order)


async def answer_order(order: Order) -> Billed | None:
    raise_for_note(order)


@pytest.mark.parametrize(
    ("function", "answers", "is_published"),
    [
        (observe_order, None, False),
        (observe_order, True, True),
        (answer_order, None, True),
        (answer_order, False, False),
    ],
)
async def test_only_answering_consumer_publishes_notices(counterfoil_database, function, answers, is_published):
    database, consumer = counterfoil_database, Consumer("billing")
    consumer.listener(policy=Policy(attempts=1), answers=answers)(function)
    events = order("a", 1, "refuse"), order("a", 2, operation="a-1"), order("b", 1, "fail")
    with database.recording() as written:
        await process_events(database, consumer, *events)
        assert await dismiss_dead_letters(database.engine, Selection(owner="billing"), "a fault in the listener")
    expected_types = ["order.refused", "order.conflict", "order.refused"] if is_published else []
    assert [entry.type for entry in written.entries] == expected_types
    assert bool(consumer.list_undeclared_answers()) == (answers is None and not is_published)


class Inquiry(Message, type="inquiry", topic="orders", replies="inquiry.refusals"):
    note: str


@pytest.mark.parametrize(("answers", "expected_types"), [(None, ["inquiry.refused"] * 2), (False, [])])
async def test_listener_may_refuse_a_request_that_has_no_other_reply(counterfoil_database, answers, expected_types):
    database, consumer = counterfoil_database, Consumer("billing")

    @consumer.listener(policy=Policy(attempts=1), answers=answers)
    async def check_inquiry(inquiry: Inquiry) -> None:
        raise_for_note(inquiry)

    notes = [("1", "refuse"), ("1", "refuse"), ("1", "changed"), ("2", "fail")]
    with database.recording() as written:
        await process_events(database, consumer, *(event("inquiry", key, {"note": note}) for key, note in notes))
        assert await dismiss_dead_letters(database.engine, Selection(owner="billing"), "a fault in the listener")
    assert [entry.type for entry in written.entries] == expected_types


async def test_consumer_that_became_an_observer_publishes_no_saved_or_parked_notice(counterfoil_database):
    database, answering, observing = counterfoil_database, Consumer("billing"), Consumer("billing")
    answering.listener(policy=Policy(attempts=1))(answer_order)
    observing.listener(observe_order)
    await process_events(database, answering, order("a", 1, "refuse"), order("b", 1, "fail"))
    async with transaction(database.engine) as connection:
        await listeners.save_listeners(connection, observing)
    with database.recording() as written:
        assert (await process_events(database, observing, order("a", 1, "refuse"))).duplicate == 1
        assert await dismiss_dead_letters(database.engine, Selection(owner="billing"), "a fault in the listener")
    assert written.entries == []
