"""Initialises the counters of a new or redefined budget from the intents that were already released.

`gateway.counted_budgets` lists the definitions that every release has been charged to. A gateway whose policy has
other definitions must call `recount_budgets` before it releases anything.
"""

import logging
from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256
from textwrap import wrap
from typing import NamedTuple

import asyncpg
import msgspec
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.gateway.budgets import Spending
from counterfoil.gateway.keys import read_principals
from counterfoil.gateway.policy import Case, Policy
from counterfoil.gateway.policy.model import SelectedBudget
from counterfoil.runtime import Driver, transaction

log = logging.getLogger("counterfoil.policy")

_BATCH_SIZE = 5000

IS_OPEN = "(status IN ('pending', 'held') OR receipt_kind = 'conflict')"
"""Released, and a refusal may still follow. A conflict counts, since its key did move money."""
RELEASED_AT = """
CASE WHEN approver IS NULL AND overridden_status IS NULL THEN created_at ELSE coalesce((
    SELECT max(at) FROM gateway.audit
    WHERE trace_id = intents.trace_id AND intent_id = intents.id AND stage IN ('APPROVED', 'STATUS_OVERRIDDEN')
), created_at) END
"""
IS_SHADOW_RELEASE = "(status = 'shadowed' AND code IS NULL AND (verdict = 'allow' OR approver IS NOT NULL))"

# An overridden intent without counters is left to `charge_lost_releases`.
_IS_CHARGED = "(overridden_status IS NULL OR counters IS NOT NULL)"
# An effect can also fail after it has succeeded, while it is watched. NOT EXISTS, so that the condition also holds for
# an effect that succeeds while `_LOCK_REFUSABLE` waits for its intent.
_MAY_FAIL_LATER = """
status = 'fulfilled' AND effect_id IS NOT NULL AND NOT EXISTS (
    SELECT FROM counterfoil.effects WHERE id = intents.effect_id AND state = 'succeeded' AND watch_until IS NULL
)
"""
_LOCK_REFUSABLE = f"""
SELECT id, tenant, action, currency, proposer, account, reference, counters, {RELEASED_AT} AS released_at
FROM gateway.intents WHERE ({IS_OPEN} OR ({_MAY_FAIL_LATER})) AND {_IS_CHARGED}
ORDER BY id FOR NO KEY UPDATE
"""
_SUM_RELEASED = f"""
SELECT tenant, action, currency, {{per}} AS subject, status = 'shadowed' AS shadow,
       count(*) AS intent_count, coalesce(sum(amount_minor), 0) AS amount_minor
FROM gateway.intents
WHERE (status = 'fulfilled' OR {IS_OPEN} OR {IS_SHADOW_RELEASE}) AND {_IS_CHARGED} AND {{per}} IS NOT NULL
  AND ($1::timestamptz IS NULL OR {RELEASED_AT} >= $1)
GROUP BY 1, 2, 3, 4, 5
"""
_DELETE_COUNTERS = """
DELETE FROM gateway.counters WHERE budget IN ($1, 'shadow:' || $1) AND starts_at IS NOT DISTINCT FROM $2
"""
_SET_COUNTER_IDS = "UPDATE gateway.intents SET counters = $2 WHERE id = $1"


class BudgetDefinitions(NamedTuple):
    digest: str
    """Of all of them. Empty for a policy without budgets."""
    by_digest: dict[str, SelectedBudget]


def build_budget_definitions(policy: Policy, groups: Mapping[str, str]) -> BudgetDefinitions:
    """Identify each budget by all that determines its counters, which excludes the size of its cap."""
    by_digest = {}
    for entry in policy.budgets:
        budget, globs = entry.budget, entry.selection.globs
        selectors = {name: sorted(globs[name].patterns) for name in globs}
        members = sorted(entry.selection.list_actions(groups)) if "group" in globs else None
        by_digest[_hash([budget.id, budget.per, budget.period, budget.currency, selectors, members])] = entry
    return BudgetDefinitions(_hash(sorted(by_digest)) if by_digest else "", by_digest)


def _hash(value: object) -> str:
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


async def recount_budgets(engine: AsyncEngine, definitions: BudgetDefinitions, groups: Mapping[str, str]) -> None:
    """Make `definitions` the counted ones, and recount those that were not. Releases wait until it commits."""
    async with transaction(engine) as connection:
        if await connection.fetchval("SELECT digest FROM gateway.counted_budgets") == definitions.digest:
            return
        now = await connection.fetchval("SELECT now FROM gateway.lock_gate(alone => true)")
        counted = set(await connection.fetchval("SELECT definitions FROM gateway.counted_budgets"))
        if entries := [entry for digest, entry in definitions.by_digest.items() if digest not in counted]:
            log.info("counting earlier releases for budgets %s", ", ".join(entry.budget.id for entry in entries))
            recount = _Recount(connection, now, groups, await read_principals(connection))
            # First, because its row locks keep a refusal from committing between the sum and the new counter ids.
            await recount.link_refusable_intents(entries)
            for entry in entries:
                await recount.rebuild_counters(entry)
        await connection.execute(
            "UPDATE gateway.counted_budgets SET digest = $1, definitions = $2",
            definitions.digest,
            list(definitions.by_digest),
        )


class _Recount:
    def __init__(
        self, connection: Driver, now: datetime, groups: Mapping[str, str], principals: Mapping[str, str]
    ) -> None:
        self._connection = connection
        self._now = now
        self._groups = groups
        self._principals = principals

    async def link_refusable_intents(self, entries: list[SelectedBudget]) -> None:
        """Update the counter ids of each intent that can still be refused, so that this frees what is counted."""
        cursor = await self._connection.cursor(_LOCK_REFUSABLE)
        while rows := await cursor.fetch(_BATCH_SIZE):
            updates = []
            for row in rows:
                counter_ids = set(wrap(row["counters"] or "", 32))
                expected_ids = set(counter_ids)
                for entry in entries:
                    if (subject := row[entry.budget.per]) is None:
                        continue
                    case, is_selected = self._build_case(entry, row, subject)
                    (meter,) = Spending(self._now).meters([entry.budget], case, shadow=False)
                    if is_selected and (meter.starts_at is None or row["released_at"] >= meter.starts_at):
                        expected_ids.add(meter.id)
                    else:
                        expected_ids.discard(meter.id)
                if expected_ids != counter_ids:
                    updates.append((row["id"], "".join(sorted(expected_ids))))
            await self._connection.executemany(_SET_COUNTER_IDS, updates)

    async def rebuild_counters(self, entry: SelectedBudget) -> None:
        budget = entry.budget
        starts_at = budget.period_start(self._now)
        await self._connection.execute(_DELETE_COUNTERS, budget.id, starts_at)
        cursor = await self._connection.cursor(_SUM_RELEASED.format(per=budget.per), starts_at)
        while rows := await cursor.fetch(_BATCH_SIZE):
            spending = Spending(self._now)
            for row in rows:
                case, is_selected = self._build_case(entry, row, row["subject"])
                if is_selected:
                    (meter,) = spending.meters([budget], case, row["shadow"])
                    meter.added += int(row["amount_minor" if budget.currency else "intent_count"])
                    meter.may_exceed_cap = True
            await spending.write(self._connection)

    def _build_case(self, entry: SelectedBudget, row: asyncpg.Record, subject: str) -> tuple[Case, bool]:
        """Return the part of a released intent that the budget reads, and whether the budget selects it."""
        group = self._groups.get(row["action"])
        case = Case(
            action=row["action"], group=group or "", tenant=row["tenant"], proposer="", currency=row["currency"]
        )
        setattr(case, entry.budget.per, self._principals[subject] if entry.budget.per == "proposer" else subject)
        # The group of an action that is no longer registered is unknown, so it counts for every group.
        is_selected = all(
            (value := getattr(case, selector)) in globs or not value
            for selector, globs in entry.selection.globs.items()
        )
        return case, is_selected
