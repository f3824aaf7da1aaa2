"""Counts what has been released against each budget.

Counters are read without a lock and added to last, so that a busy one is locked only for the commit.
If that addition passes a cap, another transaction got in between, and ours starts again.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from textwrap import wrap

import msgspec
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.credits import canonical_reference
from counterfoil.gateway.policy import Budget, Case
from counterfoil.runtime import Driver, transaction

_READ = "SELECT id, spent FROM gateway.counters WHERE id = ANY ($1::uuid[])"

# In id order here and in _LOCK, so that two transactions cannot each wait for the other.
_ADD = """
INSERT INTO gateway.counters (id, tenant, budget, subject, currency, starts_at, spent)
SELECT * FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::timestamptz[], $7::bigint[])
ORDER BY 1 ON CONFLICT (id) DO UPDATE SET spent = counters.spent + excluded.spent RETURNING id, spent
"""
_LOCK = "SELECT FROM gateway.counters WHERE id = ANY ($1::uuid[]) ORDER BY id FOR NO KEY UPDATE"
_FREE = """
UPDATE gateway.counters SET spent = spent - CASE WHEN currency IS NULL THEN $2::numeric ELSE $3 END WHERE id = $1
"""
_CURRENT = """
SELECT counted.* FROM unnest($2::text[]) AS wanted (name), LATERAL (
    SELECT id, tenant, subject, spent FROM gateway.counters
    WHERE budget = $1 AND tenant = wanted.name AND left(subject, 200) >= left($4, 200)
      AND coalesce(starts_at, '-infinity') = coalesce($3::timestamptz, '-infinity')
    ORDER BY left(subject, 200) LIMIT $5
) counted ORDER BY subject, tenant LIMIT $5
"""


class Overtaken(Exception):
    """Another transaction changed what this one was decided on."""


class Meter(msgspec.Struct, gc=False):
    """One counter, as this transaction knows it."""

    id: str
    tenant: str
    label: str
    budget: Budget
    subject: str
    starts_at: datetime | None
    spent: int = 0
    added: int = 0
    may_exceed_cap: bool = False
    """Set for money that has moved already, which counts whether or not there is room."""

    def cost(self, case: Case) -> int:
        return 1 if self.budget.currency is None else case.amount_minor or 0


def _counter_id(name: tuple[str, str, str], budget: Budget, starts_at: datetime | None) -> str:
    identity = msgspec.json.encode([name, budget.per, budget.period, budget.currency, starts_at])
    return sha256(identity).hexdigest()[:32]


class Spending:
    """One transaction's: name the counters, `read` them, `charge` them, and `write`."""

    def __init__(self, now: datetime) -> None:
        self._now = now
        self._meters: dict[tuple[str, str, str], Meter] = {}

    def meters(self, budgets: Iterable[Budget], case: Case, shadow: bool) -> list[Meter]:
        """What is in shadow is counted apart, so that its verdicts are those that it would get live."""
        found = []
        for budget in budgets:
            subject = getattr(case, budget.per)
            label = f"shadow:{budget.id}" if shadow else budget.id
            name = label, case.tenant, canonical_reference(subject) if budget.per == "reference" else subject
            if (meter := self._meters.get(name)) is None:
                starts_at = budget.period_start(self._now)
                id = _counter_id(name, budget, starts_at)
                meter = self._meters[name] = Meter(id, case.tenant, label, budget, name[2], starts_at)
            found.append(meter)
        return found

    async def read(self, driver: Driver) -> None:
        if by_id := {meter.id: meter for meter in self._meters.values()}:
            for id, spent in await driver.fetch(_READ, list(by_id)):
                by_id[id.hex].spent = int(spent)

    @staticmethod
    def exceeded(meters: Iterable[Meter], case: Case) -> Budget | None:
        for meter in meters:
            if meter.spent + meter.added + meter.cost(case) > meter.budget.cap:
                return meter.budget
        return None

    @staticmethod
    def charge(meters: Iterable[Meter], case: Case) -> None:
        for meter in meters:
            meter.added += meter.cost(case)

    async def write(self, driver: Driver) -> None:
        if charged := {each.id: each for each in self._meters.values() if each.added}:
            rows = [
                (each.id, each.tenant, each.label, each.subject, each.budget.currency, each.starts_at, each.added)
                for each in charged.values()
            ]
            for id, spent in await driver.fetch(_ADD, *zip(*rows, strict=True)):
                if spent > charged[id.hex].budget.cap and not charged[id.hex].may_exceed_cap:
                    raise Overtaken


async def free(driver: Driver, refused: Iterable[tuple[str, int | None]]) -> None:
    """Give back what these intents reserved. Each is its counters and its amount."""
    counts: Counter[str] = Counter()
    amounts: Counter[str] = Counter()
    for counters, amount_minor in refused:
        for id in wrap(counters, 32):
            counts[id] += 1
            amounts[id] += amount_minor or 0
    if counts:
        await driver.execute(_LOCK, list(counts))
        await driver.executemany(_FREE, [(id, count, amounts[id]) for id, count in counts.items()])


async def read_meters(
    engine: AsyncEngine, budget: Budget, tenants: Sequence[str], *, start: str = "", limit: int = 100
) -> list[Meter]:
    """What has been spent in the current period, by subject, from the subject `start` on."""
    starts_at = budget.period_start(datetime.now(UTC))
    start = canonical_reference(start) if budget.per == "reference" else start
    async with transaction(engine) as driver:
        rows = await driver.fetch(_CURRENT, budget.id, tenants, starts_at, start, limit)
    return [
        Meter(id.hex, tenant, budget.id, budget, subject, starts_at, int(spent))
        for id, tenant, subject, spent in rows
        # The others were counted under an earlier definition of this budget.
        if id.hex == _counter_id((budget.id, tenant, subject), budget, starts_at)
    ]
