"""The wire format, and records captured from the real peers, checked without Java."""

import pytest

from counterfoil.consumers import running
from counterfoil.contracts import headers_of, seal
from counterfoil.contracts.ordering import ORDER_HEADER
from counterfoil.credits import CreditRequested
from counterfoil.ledger import ledger
from tests.interop import wire
from tests.interop.wire import golden, to_send, written
from tests.support.kafka import publish, read_topic


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("request", CreditRequested(account=wire.ACCOUNT, amount_minor=2500, currency="EUR")),
        ("tombstone", wire.AccountErased(account=wire.ACCOUNT)),
    ],
)
def test_python_writes_the_golden_bytes(name, message):
    sealed = seal(message, "event-1", "refunds", "2026-01-01T00:00:00.000Z", "acme", "refund-42")
    assert {"key": sealed.key, "headers": headers_of(sealed.attributes), "value": sealed.data} == to_send(golden(name))


async def test_the_ledger_answers_the_golden_request_with_the_golden_receipt(engine, settings):
    await wire.open_books(engine, settings)
    await publish(settings, wire.REQUESTS, to_send(golden("request")))
    async with running(ledger, settings=settings):
        (receipt,) = await read_topic(settings, wire.RECEIPTS, 1)
    assert written(receipt, varying=("ce_time", ORDER_HEADER)) == golden("receipt")


@pytest.mark.parametrize(
    "name", ["spring", "debezium-plain", "debezium-string", "debezium-wrapped-string", "debezium-wrapped-object"]
)
async def test_captured_records_are_consumed(engine, settings, name):
    await wire.open_books(engine, settings)
    await publish(settings, wire.REQUESTS, *map(to_send, golden(name)))
    await wire.check_consumed(engine, settings, wire.SPRING if name == "spring" else wire.DEBEZIUM)


@pytest.mark.parametrize("count", wire.PARTITION_COUNTS)
async def test_keys_land_where_java_put_them(engine, settings, count):
    java = [int(each) for each in golden("partitions")[str(count)].split()]
    assert await wire.relayed_partitions(engine, settings, count) == java
