"""Shadow mode: how often what the gateway would have done is what really happened."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.gateway import audit
from counterfoil.gateway.intents import Declined, parsed, read_intents, unknown_intent
from counterfoil.gateway.keys import ApiKey
from counterfoil.gateway.policy import Case
from counterfoil.gateway.proposals import Invalid
from counterfoil.runtime import Driver, connect, transaction

_COUNT = """
INSERT INTO gateway.shadow_tallies (tenant, action, shadowed) VALUES ($1, $2, $3)
ON CONFLICT (tenant, action) DO UPDATE SET shadowed = shadow_tallies.shadowed + excluded.shadowed
"""
_REVIEW = """
INSERT INTO gateway.reviews (intent_id, reviewer, agreed) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING true
"""
_COUNT_REVIEW = """
UPDATE gateway.shadow_tallies SET reviewed = reviewed + 1, agreed = agreed + $3::bool::int
WHERE tenant = $1 AND action = $2
"""
_REPORT = """
SELECT tenant, action, shadowed, reviewed, agreed, agreed::float8 / nullif(reviewed, 0) FROM gateway.shadow_tallies
WHERE tenant = coalesce($1, tenant) ORDER BY tenant, action
"""


@dataclass(frozen=True, slots=True)
class Agreement:
    tenant: str
    action: str
    shadowed: int
    reviewed: int
    agreed: int
    agreement: float | None
    """The share of the reviewed that agreed."""


async def count_shadowed(driver: Driver, cases: Iterable[Case]) -> None:
    if counts := Counter((case.tenant, case.action) for case in cases):
        await driver.executemany(_COUNT, sorted((*name, count) for name, count in counts.items()))


async def review(
    engine: AsyncEngine,
    reviewer: ApiKey,
    id: str,
    *,
    happened: bool,
    params: dict[str, Any] | None = None,
    reason: str | None = None,
) -> bool:
    """Record, once, whether the action was really carried out, and any `params` that differed. Says if that agrees."""
    async with transaction(engine) as driver:
        intent = (await read_intents(driver, [id], tenant=reviewer.tenant)).get(id)
        if intent is None:
            raise unknown_intent()
        if intent.status != "shadowed":
            raise Declined(
                "not_shadowed", f"this intent is {intent.status}, and only a shadowed one is reviewed", intent
            )
        proposed, real = parsed(intent.params), params or {}
        if real and not (happened and real.keys() <= proposed.keys()):
            raise Invalid(("params", "only for what happened, and only with the intent's own parameters"))
        would_run = intent.decision.code is None
        agreed = happened == would_run and proposed | real == proposed
        if not await driver.fetchval(_REVIEW, id, reviewer.id, agreed):
            raise Declined("already_reviewed", "this intent has been reviewed", intent)
        await driver.execute(_COUNT_REVIEW, reviewer.tenant, intent.action, agreed)
        detail = audit.detail_of({"happened": happened, "fields": list(real), "reason": reason, "agreed": agreed})
        decided = intent.decision.policy_version, intent.decision.rule
        await audit.record(driver, [(reviewer.tenant, intent.trace_id, id, "REVIEWED", reviewer.id, *decided, detail)])
    return agreed


async def shadow_report(engine: AsyncEngine, tenant: str | None = None) -> list[Agreement]:
    async with connect(engine) as driver:
        return [Agreement(*row) for row in await driver.fetch(_REPORT, tenant)]
