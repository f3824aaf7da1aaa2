"""Retention is safe whatever time a producer gives a message, and if it gives none."""

from datetime import timedelta

import pytest

from counterfoil.consumers.workers.retention import RetentionWorker
from tests.support.delivery import process_events
from tests.support.shop import billing, dead_letters, effects, order, rows


async def prune_everything(database):
    await rows(database.engine, "UPDATE counterfoil.inbox SET handled_at = now() - interval '2 hours'")
    assert await RetentionWorker(database.engine, billing, timedelta(hours=1)).step()
    assert await rows(database.engine, "TABLE counterfoil.inbox") == []


@pytest.mark.parametrize("time", [b"2999-01-01T00:00:00.000Z", b"2999-01-01T00:00:00+02:00", None])
async def test_resend_of_pruned_message_dated_ahead_or_not_at_all_is_not_applied(counterfoil_database, time):
    def build_event(customer):
        built = order(customer, 1)
        return built | {"headers": [*built["headers"], ("ce_time", time)]}

    database = counterfoil_database
    await process_events(database, billing, build_event("a"), timestamp_ms=-1)
    await prune_everything(database)
    await process_events(database, billing, build_event("a"), build_event("b"), timestamp_ms=-1)
    assert await effects(database.engine) == ["a-1", "b-1"]
    assert [(letter.operation, letter.cause) for letter in await dead_letters(database.engine)] == [
        ("a-1", "older_than_retention")
    ]
