"""Finds an operation in one database by its key or id, wherever it has got to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.deliveries import LISTENERS
from counterfoil.contracts import headers_of, operation_id
from counterfoil.runtime import transaction

MAX_UNSENT_READ = 10_000

_BY_KEY = "hashtext(tenant || operation) = ANY (ARRAY(SELECT hashtext(each || $2) FROM unnest($3::text[]) each))"
_FIND = f"""
SELECT tenant, operation FROM counterfoil.inbox WHERE id = ANY ($1::uuid[])
UNION SELECT tenant, operation FROM counterfoil.effects WHERE id = ANY ($1)
UNION SELECT tenant, operation FROM counterfoil.effects WHERE {_BY_KEY} AND operation = $2
UNION SELECT tenant, operation FROM counterfoil.parked WHERE {_BY_KEY} AND operation = $2
"""
# An index by operation would tax every enqueue, so the outbox's head is sifted.
# Delayed messages have a head of their own, or enough of them would hide all that is due.
_UNSENT = f"""
SELECT attributes, topic, enqueued_at FROM (
    (SELECT * FROM counterfoil.outbox WHERE NOT delayed ORDER BY xid LIMIT {MAX_UNSENT_READ})
    UNION ALL (SELECT * FROM counterfoil.outbox WHERE delayed ORDER BY enqueued_at, id LIMIT {MAX_UNSENT_READ})
) oldest WHERE position($1 IN attributes) > 0
"""


@dataclass(frozen=True, slots=True)
class Unsent:
    tenant: str
    type: str
    topic: str
    due_at: datetime
    """In the future, if it is delayed."""


async def find_operations(
    engine: AsyncEngine, tenants: Sequence[str], key: str, id: str | None = None
) -> set[tuple[str, str]]:
    """The tenant and key of what has this key in one of the tenants, or this id in any."""
    async with transaction(engine) as driver:
        listeners = await driver.fetch(LISTENERS)
        ids = [operation_id(id_scope, tenant, type, key) for _, id_scope, type in listeners for tenant in tenants]
        rows = await driver.fetch(_FIND, [*ids, id] if id else ids, key, tenants)
    waiting = await unsent(engine, key)
    return {(row[0], row[1]) for row in rows} | {(each.tenant, key) for each in waiting if each.tenant in tenants}


async def unsent(engine: AsyncEngine, operation: str) -> list[Unsent]:
    """The messages of any tenant that have this key, among the first `MAX_UNSENT_READ` due and as many delayed."""
    async with transaction(engine) as driver:
        rows = await driver.fetch(_UNSENT, f"\n{operation}".encode())
    found = []
    for attributes, topic, due_at in rows:
        headers = {name: value.decode(errors="replace") for name, value in headers_of(attributes)}
        if headers["ce_operation"] == operation:
            found.append(Unsent(headers["ce_tenant"], headers["ce_type"], topic, due_at))
    return found


async def listeners_of(engine: AsyncEngine, type: str) -> list[str]:
    """The consumers that have ever taken this type."""
    async with transaction(engine) as driver:
        return [name for name, _, taken in await driver.fetch(LISTENERS) if taken == type]
