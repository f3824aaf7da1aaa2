"""Every refusal leaves a record for an operator, with or without a reply topic."""

import logging

import pytest
from prometheus_client import CollectorRegistry

from counterfoil.consumers import Consumer, Policy, Refused, running
from counterfoil.consumers.admin import Selection, deliveries, dismiss_dead_letters, retry_dead_letters
from counterfoil.contracts import Message
from counterfoil.outbox import enqueue
from counterfoil.runtime import ensure_topics
from tests.support.shop import Order, billing, caught_up, rows
from tests.support.waiting import eventually


class Shipment(Message, type="refusals.shipment"):
    address: str


def make_consumer(errors):
    """Return a consumer whose listener raises the next of `errors` for each message."""
    consumer = Consumer("shipping")

    @consumer.listener(policy=Policy(attempts=1))
    async def ship(shipment: Shipment) -> None:
        if errors:
            raise errors.pop(0)

    return consumer


async def fetch_refusal(engine, operation):
    (handled,) = await deliveries(engine, "default", operation)
    return handled.refusal_code, handled.refusal_reason


@pytest.mark.parametrize(("reason", "stored"), [("Elm Street", "Elm Street"), ("Elm\0\ud800", "Elm\\x00\\ud800")])
async def test_refusal_without_reply_topic_is_stored_and_logged(counterfoil_database, caplog, reason, stored):
    database, consumer = counterfoil_database, make_consumer([Refused(reason, code="no_route")])
    refused, duplicate = await database.deliver_twice(consumer, Shipment(address="Elm Street"), operation="first")
    applied = await database.deliver(consumer, Shipment(address="Oak Street"), operation="second")

    assert (refused.kind, refused.refusal_code, refused.refusal_reason) == ("refused", "no_route", stored)
    assert (refused.messages, duplicate.kind, applied.refusal_code) == ([], "duplicate", None)
    assert await fetch_refusal(database.engine, "first") == ("no_route", stored)
    assert await fetch_refusal(database.engine, "second") == (None, None)
    (record,) = (record for record in caplog.records if record.name == "counterfoil.consumer")
    assert (record.levelno, record.operation) == (logging.WARNING, "first")
    assert "refused with code 'no_route'" in record.getMessage() and "Elm" not in caplog.text


async def test_refusal_details_are_read_from_notice_when_columns_are_null(counterfoil_database):
    database = counterfoil_database
    await database.deliver(billing, Order(customer="a", number=1, note="refuse"), operation="first")
    await rows(database.engine, "UPDATE counterfoil.inbox SET refusal_code = NULL, refusal_reason = NULL")
    assert await fetch_refusal(database.engine, "first") == ("no_credit", "no credit")


async def test_dismissal_stores_its_reason(counterfoil_database):
    database = counterfoil_database
    await database.deliver(make_consumer([ValueError()]), Shipment(address="Elm Street"), operation="first")
    await dismiss_dead_letters(database.engine, Selection(), "shipped manually")
    assert await fetch_refusal(database.engine, "first") == ("dismissed", "shipped manually")


async def test_refusal_on_retry_is_stored_and_counted(engine, settings):
    consumer, registry = make_consumer([ValueError(), Refused("too far", code="no_route")]), CollectorRegistry()
    await ensure_topics(settings, consumer.all_topics)
    async with engine.begin() as connection:
        await enqueue(connection, Shipment(address="Elm Street"), operation="first")
    async with running(consumer, settings=settings, registry=registry):
        await caught_up(engine, settings, "shipping")
        await retry_dead_letters(engine, Selection())
        labels = {"consumer": "shipping", "outcome": "refused"}

        async def is_counted():
            return registry.get_sample_value("counterfoil_consumer_messages_total", labels) == 1

        await eventually(is_counted, "the refusal to be counted")
    assert await fetch_refusal(engine, "first") == ("no_route", "too far")
