"""Reads effects for an operator: above all those that wait for a person, and what is known of each."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import msgspec
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.runtime import Driver, redact, transaction

OVERDUE_AFTER_S = 30

_HELD = """
SELECT id, tenant, type, operation, due_at, sends, data FROM counterfoil.effects
WHERE state = '{}' AND tenant = coalesce($1, tenant) AND id = coalesce($4, id) ORDER BY due_at, id LIMIT $2 OFFSET $3
"""
_OF_OPERATION = """
SELECT id, type, state, scheduled_at, due_at, data AS request, receipt FROM counterfoil.effects
WHERE hashtext(tenant || operation) = hashtext($1::text || $2::text) AND tenant = $1 AND operation = $2
ORDER BY scheduled_at
"""
_COUNT_HELD = "SELECT count(*) FROM counterfoil.effects WHERE state = 'held' AND tenant = coalesce($1, tenant)"
# One branch for each partial index.
_OVERDUE = """
SELECT type, count(*) FROM (
    SELECT * FROM counterfoil.effects WHERE state IN ('scheduled', 'unknown', 'pending')
    UNION ALL SELECT * FROM counterfoil.effects WHERE state IN ('dispatching', 'reconciling')
) unfinished
WHERE due_at < now() - make_interval(secs => $2) AND tenant = coalesce($1, tenant) GROUP BY type ORDER BY type
"""
_EVIDENCE = """
SELECT effect_id, at, stage, attempt, actor, detail FROM counterfoil.effect_events
WHERE effect_id = ANY ($1::uuid[]) ORDER BY effect_id, id
"""


@dataclass(frozen=True, slots=True)
class Evidence:
    at: datetime
    stage: str
    attempt: int
    actor: str
    detail: str | None


@dataclass(frozen=True, slots=True)
class Hold:
    id: str
    """Also the key that the provider was given."""
    tenant: str
    type: str
    operation: str
    held_at: datetime
    sends: int
    request: object
    """Redacted."""
    evidence: list[Evidence]


@dataclass(frozen=True, slots=True)
class Call:
    """An effect in any state."""

    id: str
    type: str
    state: str
    scheduled_at: datetime
    due_at: datetime
    request: bytes
    receipt: bytes | None
    evidence: list[Evidence]


async def evidence_of(driver: Driver, ids: Collection[str]) -> dict[str, list[Evidence]]:
    found = defaultdict(list)
    for row in await driver.fetch(_EVIDENCE, list(ids)):
        found[row[0].hex].append(Evidence(*row[1:]))
    return found


async def list_holds(
    engine: AsyncEngine,
    tenant: str | None = None,
    limit: int = 100,
    *,
    waiting: bool = False,
    offset: int = 0,
    only_id: str | None = None,
) -> list[Hold]:
    """Oldest first. `waiting` gives those that wait to be sent instead."""
    async with transaction(engine) as driver:
        rows = await driver.fetch(_HELD.format("scheduled" if waiting else "held"), tenant, limit, offset, only_id)
        evidence = await evidence_of(driver, [row[0].hex for row in rows])
    return [
        Hold(id.hex, tenant, type, operation, held_at, sends, redact(msgspec.json.decode(data)), evidence[id.hex])
        for id, tenant, type, operation, held_at, sends, data in rows
    ]


async def count_holds(engine: AsyncEngine, tenant: str | None = None) -> int:
    async with transaction(engine) as driver:
        return int(await driver.fetchval(_COUNT_HELD, tenant))


async def overdue_effects(engine: AsyncEngine, tenant: str | None = None) -> dict[str, int]:
    """How many of each type have been due for `OVERDUE_AFTER_S`, with no worker taking them."""
    async with transaction(engine) as driver:
        return {row[0]: row[1] for row in await driver.fetch(_OVERDUE, tenant, OVERDUE_AFTER_S)}


async def calls_of(engine: AsyncEngine, tenant: str, operation: str) -> list[Call]:
    async with transaction(engine) as driver:
        rows = await driver.fetch(_OF_OPERATION, tenant, operation)
        evidence = await evidence_of(driver, [row[0].hex for row in rows])
    return [Call(**dict(row, id=row[0].hex), evidence=evidence[row[0].hex]) for row in rows]
