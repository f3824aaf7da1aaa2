"""What ends an intent's wait for approval: an approver's yes or no, a cancellation, or time."""

from datetime import datetime
from functools import partial

import asyncpg
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.gateway import audit
from counterfoil.gateway.actions import Actions
from counterfoil.gateway.gate import Gate, Gateway, Ruling
from counterfoil.gateway.intents import COLUMNS, Declined, Intent, Status, from_row, parsed, unknown_intent
from counterfoil.gateway.keys import ApiKey, read_key
from counterfoil.gateway.proposals import Invalid, Proposal, ProposalReader
from counterfoil.gateway.shadow import count_shadowed
from counterfoil.runtime import Driver, transaction

_LOCK = f"SELECT {COLUMNS}, tenant, digest FROM gateway.intents WHERE id = $1 FOR NO KEY UPDATE"

_EXPIRED = f"""
SELECT {COLUMNS}, tenant FROM gateway.intents WHERE status = 'awaiting_approval' AND expires_at <= now()
ORDER BY expires_at LIMIT 100 FOR NO KEY UPDATE SKIP LOCKED
"""

# Compare and set. `|| ''` keeps the planner on the primary key.
_CONCLUDE = f"""
UPDATE gateway.intents
SET status = $2, rule = $3, policy_version = $4, code = $5, reason = $6, counters = $7, approver = $8
WHERE id = $1 AND status || '' = 'awaiting_approval' RETURNING {COLUMNS}
"""


class _Wait:
    """An intent that awaits approval, locked."""

    def __init__(self, driver: Driver, row: asyncpg.Record) -> None:
        self.intent = from_row(row)
        self.row = row
        self._driver = driver

    @classmethod
    async def lock(cls, driver: Driver, tenant: str, id: str) -> _Wait:
        row = await driver.fetchrow(_LOCK, id)
        if row is None or row["tenant"] != tenant:
            raise unknown_intent()
        if row["status"] != "awaiting_approval":
            raise Declined("not_awaiting", f"this intent is {row['status']}, not awaiting approval", from_row(row))
        return cls(driver, row)

    def ending(self, status: Status, code: str, reason: str | None) -> Ruling:
        decided = self.intent.decision
        return Ruling(status, "deny", decided.rule, decided.policy_version, code, reason)

    def expired(self) -> Ruling:
        return self.ending("denied", "approval_expired", "nobody approved it in time")

    async def note(self, stage: str, actor: str, detail: str | None = None, ruling: Ruling | None = None) -> None:
        intent = self.intent
        decided = ruling or intent.decision
        row = self.row["tenant"], intent.trace_id, intent.id, stage, actor, decided.policy_version, decided.rule, detail
        await audit.record(self._driver, [row])

    async def conclude(self, ruling: Ruling, stage: str, actor: str, approver: str | None = None) -> Intent:
        decided = ruling.rule, ruling.policy_version, ruling.code, ruling.reason
        (row,) = await self._driver.fetch(_CONCLUDE, self.intent.id, ruling.status, *decided, ruling.counters, approver)
        detail = ruling.code and audit.detail_of({"code": ruling.code, "reason": ruling.reason})
        await self.note(stage, actor, detail, ruling)
        return from_row(row)


async def approve(gateway: Gateway, approver: ApiKey, id: str, reason: str | None = None) -> Intent:
    """Release the intent if all that the approval rests on still holds, or raise `Declined`."""
    outcome = await gateway.through_gate(partial(_approve, gateway.actions, approver, id, reason))
    if isinstance(outcome, Declined):
        raise outcome
    if outcome.status == "denied":
        raise outcome.denial()
    return outcome


async def _approve(actions: Actions, approver: ApiKey, id: str, reason: str | None, gate: Gate) -> Intent | Declined:
    """Returns what it declines, so that the attempt's audit row commits."""
    wait = await _Wait.lock(gate.driver, approver.tenant, id)
    intent, proposer = wait.intent, await read_key(gate.driver, wait.intent.proposer)
    if _is_past(intent.expires_at, gate.now):
        return await wait.conclude(wait.expired(), "APPROVAL_EXPIRED", audit.SYSTEM)
    if declined := _obstacle(actions, intent, proposer, approver, gate):
        await wait.note("APPROVAL_TURNED_AWAY", approver.id, audit.detail_of({"code": declined.code}))
        return Declined(declined.code, str(declined), intent)

    await wait.note("APPROVED", approver.id, reason and audit.detail_of({"reason": reason}))
    proposal = proposal_of(actions, intent, proposer)
    if proposer.revoked_at is not None:
        ruling = wait.ending("denied", "proposer_revoked", "the key that proposed it has been revoked")
    elif proposal is None or proposal.digest() != wait.row["digest"]:
        ruling = wait.ending("denied", "changed", "its parameters, facts, evidence or message are not as they were")
    else:
        (ruling,) = await gate.rule_on([proposal], approved=True)
        await wait.note("POLICY_REEVALUATED", audit.SYSTEM, audit.verdict_of(ruling.verdict, ruling.code), ruling)
        await count_shadowed(gate.driver, [proposal.case] if ruling.status == "shadowed" else [])
    return await wait.conclude(ruling, ruling.stage, audit.SYSTEM, approver.id)


def _is_past(moment: datetime | None, now: datetime) -> bool:
    return moment is None or moment <= now


def _obstacle(actions: Actions, intent: Intent, proposer: ApiKey, approver: ApiKey, gate: Gate) -> Declined | None:
    if approver.principal == proposer.principal:
        return Declined("own_proposal", "this key has the proposer's name, and nobody approves their own proposal")
    return gate.closed_to_action(actions, approver.tenant, intent.action)


def proposal_of(actions: Actions, intent: Intent, proposer: ApiKey) -> Proposal | None:
    """The stored intent as today's code reads it. None if that no longer takes it."""
    document = {
        "action": intent.action,
        "params": parsed(intent.params),
        "reference": intent.reference,
        "model": intent.model,
        "evidence": parsed(intent.evidence) or (),
    }
    try:
        return ProposalReader(actions, proposer, intent.trace_id).read(intent.key, document)
    except Invalid:
        return None


async def reject(engine: AsyncEngine, approver: ApiKey, id: str, reason: str) -> Intent:
    async with transaction(engine) as driver:
        wait = await _Wait.lock(driver, approver.tenant, id)
        return await wait.conclude(wait.ending("denied", "rejected", reason), "REJECTED", approver.id, approver.id)


async def cancel(engine: AsyncEngine, caller: ApiKey, id: str, reason: str | None = None) -> Intent:
    """An operator may cancel any intent of the tenant, and a proposer its own."""
    async with transaction(engine) as driver:
        wait = await _Wait.lock(driver, caller.tenant, id)
        if caller.role != "operator" and caller.principal != (await read_key(driver, wait.intent.proposer)).principal:
            raise Declined("not_yours", "only its own proposer, or an operator, can cancel an intent")
        return await wait.conclude(wait.ending("cancelled", "cancelled", reason), "CANCELLED", caller.id)


async def expire(engine: AsyncEngine) -> int:
    """Deny some of the intents whose wait has run out, and say how many."""
    async with transaction(engine) as driver:
        waits = [_Wait(driver, row) for row in await driver.fetch(_EXPIRED)]
        for wait in waits:
            await wait.conclude(wait.expired(), "APPROVAL_EXPIRED", audit.SYSTEM)
    return len(waits)
