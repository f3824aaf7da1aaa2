"""The relay against a broker that closes the connection on a large request, as Azure Event Hubs does."""

import pytest

from counterfoil.contracts import MAX_MESSAGE_BYTES
from counterfoil.outbox import Relay
from counterfoil.runtime import ensure_topics
from tests.support.sending import commit, drain, orders, sent
from tests.support.shop import rows


@pytest.mark.parametrize("note_bytes", [300_000, MAX_MESSAGE_BYTES - 200])
async def test_relay_sends_batches_whose_total_exceeds_the_broker_request_limit(administrator, engine, note_bytes):
    await ensure_topics(administrator, ["orders"])
    customers = "abcdefgh"
    await commit(engine, [order for customer in customers for order in orders(customer, 1, 2, note="x" * note_bytes)])
    relay = Relay(engine, administrator)
    try:
        await drain(relay)
    finally:
        await relay.close()
    assert await rows(engine, "SELECT count(*) FROM counterfoil.parked") == [(0,)]
    assert await sent(administrator) == {customer: [1, 2] for customer in customers}


async def test_record_above_the_request_limit_is_parked_without_blocking_other_keys(administrator, engine):
    await ensure_topics(administrator, ["orders"])
    insert = "INSERT INTO counterfoil.outbox (topic, key, data, attributes) VALUES ('orders', 'large', $1, '')"
    await rows(engine, insert, b"x" * 1_047_000)
    await commit(engine, orders("a", 1))
    relay = Relay(engine, administrator)
    try:
        await drain(relay)
    finally:
        await relay.close()
    assert await rows(engine, "SELECT cause FROM counterfoil.parked") == [("MessageSizeTooLargeError",)]
    assert await sent(administrator) == {"a": [1]}
