"""G3, G4 and G5: once for each identity, with the same answer ever after."""

import asyncio
import signal
from itertools import product

import pytest
from cloudevents.core.bindings import kafka as cloudevents_kafka
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Refused, running
from counterfoil.consumers.admin import status
from counterfoil.contracts import Conflict, Message, Refusal
from tests.support.kafka import data, event, header, list_message_headers, publish, read_topic
from tests.support.processes import counterfoil_process
from tests.support.shop import Billed, Order, billing, caught_up, deliver, effects, move_group, order, write_effect

ORDER = Order(customer="a", number=1)


def wire(record):
    return record.key, record.value, list_message_headers(record)


@pytest.mark.usefixtures("shop")
async def test_a_duplicate_gets_the_saved_receipt_unchanged(engine, settings):
    await deliver(engine, settings, billing, order("a", 1), order("a", 1))
    respelt = event("order", "a-1", b'{ "number": 1, "note": "", "customer": "a" }', key="a")
    await deliver(engine, settings, billing, respelt)
    first, *repeats = await read_topic(settings, "answers")
    assert [wire(each) for each in repeats] == [wire(first)] * 2
    assert (header(first, "ce_inreplyto"), header(first, "ce_tenant")) == ("a-1", "acme")
    assert await effects(engine) == ["a-1"]


@pytest.mark.usefixtures("shop")
async def test_another_payload_is_a_conflict_with_an_identity_of_its_own(engine, settings):
    await deliver(engine, settings, billing, *(order("a", number, operation="same") for number in (1, 2, 3, 2)))
    receipt, *notices = await read_topic(settings, "answers")
    assert [header(each, "ce_type") for each in notices] == ["order.conflict"] * 3
    assert [Conflict[Order].from_wire(each.value).request.number for each in notices] == [2, 3, 2]
    assert len({header(each, "ce_operation") for each in (receipt, *notices)}) == 3
    assert await effects(engine) == ["a-1"]
    assert (await status(engine, settings)).conflicts == {"billing": 2}


async def test_tenants_and_consumers_do_not_share_identities(counterfoil_database):
    shipping = Consumer("shipping")

    @shipping.listener
    async def ship(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)

    for consumer, tenant in product([billing, shipping], "xy"):
        await counterfoil_database.deliver(consumer, ORDER, operation="same", tenant=tenant)
    assert await effects(counterfoil_database.engine) == ["a-1"] * 4


@pytest.mark.usefixtures("shop")
async def test_a_refusal_outlasts_a_rewind_and_a_change_of_mind(engine, settings):
    await deliver(engine, settings, billing, order("a", 1, "refuse"), order("a", 2))
    lenient = Consumer("billing")

    @lenient.listener
    async def bill(order: Order, session: AsyncSession) -> Billed:
        return await write_effect(session, order)

    await move_group(settings, 0)
    async with running(lenient, settings=settings):
        answers = await read_topic(settings, "answers", 4)
    refusal = Refusal[Order].from_wire(answers[0].value)
    assert (refusal.code, refusal.reason, refusal.request.number) == ("no_credit", "no credit", 1)
    assert [wire(each) for each in answers[2:]] == [wire(each) for each in answers[:2]]
    assert await effects(engine) == ["a-2"]


async def test_the_same_bytes_stay_a_duplicate_after_the_model_changes(counterfoil_database):
    class NewOrder(Message, type="order", topic="orders", replies="answers"):
        now_required: str

    changed = Consumer("billing")

    @changed.listener
    async def bill(order: NewOrder) -> None:
        raise Refused("not reached")

    first, again = [await counterfoil_database.deliver(each, ORDER, operation="k") for each in (billing, changed)]
    assert (again.kind, again.of(Billed)) == ("duplicate", first.messages)


@pytest.mark.usefixtures("shop")
async def test_two_members_racing_for_one_identity_apply_it_once(engine, settings):
    inside, both_inside = [], asyncio.Event()
    racing = Consumer("billing")

    @racing.listener
    async def bill(order: Order, session: AsyncSession, delivery: Delivery) -> Billed:
        if order.note:
            return None
        inside.append(delivery.record.partition)
        if len(inside) == 2:
            both_inside.set()
        await both_inside.wait()
        return await write_effect(session, order)

    async with running(racing, settings=settings) as one:
        await one.ready()
        async with running(racing, settings=settings, relay=False) as two:
            await two.ready()
            # The members take partitions in turn, so 0 and 1 have different owners.
            await publish(settings, "orders", order("a", 1, partition=0), order("a", 1, partition=1))
            first, second = await read_topic(settings, "answers", 2)
    assert sorted(inside) == [0, 1]
    assert wire(first) == wire(second)
    assert await effects(engine) == ["a-1"]


async def test_two_follow_ups_do_not_collide(counterfoil_database):
    generous = Consumer("billing")

    @generous.listener
    async def bill(order: Order) -> list[Billed]:
        return [Billed(customer="a", number=1)] * 2

    outcome = await counterfoil_database.deliver(generous, ORDER)
    assert len({entry.operation for entry in outcome.entries}) == 2


@pytest.mark.parametrize(("point", "saved"), [("consumer.before_commit", []), ("consumer.after_commit", ["a-1"])])
@pytest.mark.usefixtures("shop")
async def test_a_process_killed_around_its_commit_applies_once(engine, settings, tmp_path, point, saved):
    await publish(settings, "orders", order("a", 1))
    with counterfoil_process(settings, tmp_path, "run", "tests.support.shop:billing", "--no-relay", fault=point) as run:
        assert run.wait(60) == -signal.SIGKILL
    assert await effects(engine) == saved
    async with running(billing, settings=settings):
        await publish(settings, "orders", order("a", 1))
        await caught_up(engine, settings)
        answers = await read_topic(settings, "answers", 2)
    assert len({wire(each) for each in answers}) == 1
    assert await effects(engine) == ["a-1"]


@pytest.mark.usefixtures("shop")
async def test_the_cloudevents_sdk_writes_to_us_and_reads_our_answer(engine, settings):
    attributes = {"id": "7", "source": "/shop", "type": "order", "datacontenttype": "application/json"}
    theirs = cloudevents_kafka.to_binary(CloudEvent(attributes, {"customer": "a", "number": 1}), JSONFormat())
    record = {"value": theirs.value, "headers": list(theirs.headers.items())}
    await deliver(engine, settings, billing, record, record)
    assert await effects(engine) == ["a-1"]

    answer, _ = await read_topic(settings, "answers")
    message = cloudevents_kafka.KafkaMessage(headers=dict(answer.headers), key=answer.key, value=answer.value)
    ours = cloudevents_kafka.from_binary(message, JSONFormat())
    assert (ours.get_id(), ours.get_source(), ours.get_type()) == (header(answer, "ce_id"), "billing", "billed")
    assert (ours.get_extension("tenant"), ours.get_extension("inreplyto")) == ("default", "/shop 7")
    assert ours.get_data() == data(answer) == {"customer": "a", "number": 1}
    assert ours.get_time().tzinfo is not None
