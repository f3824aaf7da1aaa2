"""Requires approval for a payment that a model proposes again under another reference."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec

from counterfoil.gateway.policy import Decision
from counterfoil.gateway.policy.parsing import DEFAULT_APPROVAL_EXPIRY
from counterfoil.gateway.proposals import Proposal
from counterfoil.gateway.recount import IS_OPEN, IS_SHADOW_RELEASE, RELEASED_AT
from counterfoil.runtime import Driver

MCP_KEY_PREFIX = "mcp:"
"""Starts each key that `counterfoil mcp` derives from a reference. The index `intents_by_payment` repeats it."""

# In one order, so that two transactions cannot deadlock.
_LOCK_TENANTS = """
SELECT pg_advisory_xact_lock(hashtextextended('gateway.duplicates ' || tenant, 0)) FROM unnest($1::text[]) tenant
"""
_FIND_EARLIER = f"""
SELECT id FROM gateway.intents
WHERE starts_with(operation, '{MCP_KEY_PREFIX}') AND tenant = $1 AND action = $2 AND coalesce(account, '') = $3
  AND amount_minor = $4 AND currency = $5 AND CASE
    WHEN $6 THEN {IS_SHADOW_RELEASE} AND created_at > $7
    ELSE status || '' IN ('awaiting_approval', 'pending', 'held')
         OR ((status = 'fulfilled' OR {IS_OPEN}) AND {RELEASED_AT} > $7)
  END
LIMIT 1
"""


async def require_approval_for_duplicates(
    connection: Driver, proposals: Sequence[Proposal], decisions: list[Decision], now: datetime, window: timedelta
) -> None:
    """Replace each `allow` in `decisions` by `ask` if its MCP proposal repeats a payment made within `window`.

    Runs no statement unless there is such a proposal with an amount.
    """
    indexes = [
        index
        for index, proposal in enumerate(proposals)
        if proposal.key.startswith(MCP_KEY_PREFIX) and proposal.case.amount_minor and decisions[index].verdict != "deny"
    ]
    if not indexes:
        return
    await connection.execute(_LOCK_TENANTS, sorted({proposals[index].case.tenant for index in indexes}))
    first_ids: dict[tuple[object, ...], str] = {}
    for index in indexes:
        case, decision = proposals[index].case, decisions[index]
        payment = case.tenant, case.action, case.account or "", case.amount_minor, case.currency, decision.shadow
        stored_id = await connection.fetchval(_FIND_EARLIER, *payment, now - window)
        first_id = first_ids.setdefault(payment, stored_id.hex if stored_id else proposals[index].id)
        if first_id != proposals[index].id:
            reason = f"Intent {first_id} has the same action, account and amount under another reference."
            decisions[index] = msgspec.structs.replace(
                decision,
                verdict="ask",
                rule="@duplicate" if decision.verdict == "allow" else decision.rule,
                reason=reason,
                expires_after=decision.expires_after or DEFAULT_APPROVAL_EXPIRY,
            )
