"""Gives intents the outcomes that their receipts tell of."""

from collections.abc import Collection

from counterfoil.gateway import budgets
from counterfoil.runtime import USE_INDEXES, Driver

UNRELEASED_STATUSES = ("awaiting_approval", "denied", "cancelled", "shadowed")
UNRELEASED = f"status IN {UNRELEASED_STATUSES}"

# A receipt counts only if it echoes the intent, and a conflict notice only for want of an outcome.
# One that says applied also counts for an unreleased intent: a restore has lost the release.
ANSWER = f"""
FROM gateway.receipts
WHERE intent_id = intents.id AND type = intents.type AND fingerprint = intents.fingerprint
  AND (kind <> 'conflict' OR intents.receipt_kind IS NULL) AND (kind = 'applied' OR NOT {UNRELEASED})
ORDER BY kind = 'conflict', received_at, receipts.id LIMIT 1
"""

# Subqueries and no join, which stale statistics could plan badly.
# A conflict frees nothing: its key did move money, for another payload.
_SETTLE = f"""
WITH settled AS (
    UPDATE gateway.intents SET (status, receipt, receipt_kind) = (
        SELECT CASE kind WHEN 'applied' THEN 'fulfilled' ELSE 'refused' END, data, kind {ANSWER}
    ), overridden_status = CASE WHEN {UNRELEASED} THEN status END, code = NULL, reason = NULL
    WHERE id = ANY ($1::uuid[]) AND (status = 'pending' OR receipt_kind = 'conflict' OR {UNRELEASED})
      AND (SELECT true {ANSWER})
    RETURNING *
), audited AS (
    INSERT INTO gateway.audit (tenant, trace_id, intent_id, stage, actor, policy_version, rule, detail)
    SELECT tenant, trace_id, id, stage,
           (SELECT sender FROM gateway.receipts WHERE intent_id = settled.id AND kind = settled.receipt_kind LIMIT 1),
           policy_version, rule, detail
    FROM settled, LATERAL (
        SELECT 1, 'STATUS_OVERRIDDEN', json_build_object('status', overridden_status, 'proof', 'receipt')
        WHERE overridden_status IS NOT NULL
        UNION ALL
        SELECT 2, CASE receipt_kind WHEN 'applied' THEN 'SUCCEEDED' ELSE upper(receipt_kind) END, NULL
    ) stages (number, stage, detail)
    ORDER BY number
)
SELECT counters, amount_minor FROM settled WHERE receipt_kind = 'refused' AND counters IS NOT NULL
"""


async def settle(driver: Driver, ids: Collection[str]) -> None:
    """Safe to repeat and to race: the outcome, its audit row and the freed budget commit together, once."""
    await driver.execute(USE_INDEXES)
    await budgets.free(driver, [(row[0], row[1]) for row in await driver.fetch(_SETTLE, list(ids))])
