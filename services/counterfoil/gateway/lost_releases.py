"""Corrects the intents whose release the database has lost, as it can in a restore.

Such an intent awaits approval again, or has since been denied, cancelled or shadowed. The proof of its release is a
receipt that says applied or, for an effect, a send in the send log.
"""

import logging
from collections.abc import Collection
from functools import partial

from counterfoil.consumers.effects import SendLog, effect_row, insert_effects
from counterfoil.gateway import audit
from counterfoil.gateway.actions import Actions
from counterfoil.gateway.approvals import proposal_of
from counterfoil.gateway.gate import Gate, Gateway
from counterfoil.gateway.intents import COLUMNS, from_row
from counterfoil.gateway.keys import read_key
from counterfoil.gateway.outcomes import ANSWER, UNRELEASED, settle
from counterfoil.gateway.policy import Case
from counterfoil.gateway.proposals import OVERSEER
from counterfoil.runtime import Driver, Worker, transaction

log = logging.getLogger("counterfoil.gateway")

_BATCH_SIZE = 100

_HAS_LOST_SEND = """
EXISTS (
    SELECT FROM counterfoil.lost_effect_events
    WHERE effect_id = intents.effect_id AND stage = 'DISPATCHING' AND NOT recovered
) AND NOT EXISTS (SELECT FROM counterfoil.effects WHERE id = intents.effect_id)
"""
_FIND_PROVEN = f"""
SELECT id FROM gateway.intents_of($1::uuid[]) intents WHERE (SELECT true {ANSWER}) OR ({_HAS_LOST_SEND})
"""
_FIND_SENT = f"SELECT id FROM gateway.intents WHERE effect_id IS NOT NULL AND {UNRELEASED} AND {_HAS_LOST_SEND}"
_LOCK_SENT = f"""
SELECT {COLUMNS}, tenant, effect_id FROM gateway.intents
WHERE id = ANY ($1::uuid[]) AND {UNRELEASED} AND {_HAS_LOST_SEND} ORDER BY id FOR NO KEY UPDATE
"""
_REOPEN = """
UPDATE gateway.intents SET status = 'pending', overridden_status = status, code = NULL, reason = NULL WHERE id = $1
"""
_UNCHARGED = """
FROM gateway.intents WHERE overridden_status IS NOT NULL AND counters IS NULL
  AND status IN ('pending', 'held', 'fulfilled') AND action = ANY ($1::text[])
"""
_ANY_UNCHARGED = f"SELECT true {_UNCHARGED} LIMIT 1"
_LOCK_UNCHARGED = f"""
SELECT id, action, tenant, proposer, reference, account, amount_minor, currency {_UNCHARGED}
ORDER BY position LIMIT {_BATCH_SIZE} FOR NO KEY UPDATE SKIP LOCKED
"""
_SET_COUNTERS = "UPDATE gateway.intents SET counters = $2 WHERE id = $1"


async def override_statuses(connection: Driver, actions: Actions, intent_ids: Collection[str]) -> list[str]:
    """Correct those of these unreleased intents for which there is proof of a release, and return their ids."""
    proven_ids = [row[0].hex for row in await connection.fetch(_FIND_PROVEN, list(intent_ids))] if intent_ids else []
    if proven_ids:
        await settle(connection, proven_ids)
        await _reopen_intents(connection, actions, proven_ids)
    return proven_ids


async def _reopen_intents(connection: Driver, actions: Actions, intent_ids: Collection[str]) -> set[str]:
    """Make intents with a lost send pending, and schedule their effects to be looked up. They are never sent again.

    Returns the ids of the intents whose effect the loaded actions cannot rebuild.
    """
    unreadable_ids = set()
    for row in await connection.fetch(_LOCK_SENT, list(intent_ids)):
        intent, tenant = from_row(row), row["tenant"]
        proposal = proposal_of(actions, intent, await read_key(connection, intent.proposer))
        if proposal is None or proposal.action.effect is None or proposal.effect_id != row["effect_id"].hex:
            unreadable_ids.add(intent.id)
            continue
        effect = effect_row(proposal.action.effect, proposal.message, tenant, intent.key, OVERSEER)
        await insert_effects(connection, [effect])
        await connection.execute(_REOPEN, intent.id)
        decision, detail = intent.decision, audit.detail_of({"status": intent.status, "proof": "send"})
        stage = "STATUS_OVERRIDDEN", audit.SYSTEM, decision.policy_version, decision.rule, detail
        await audit.record(connection, [(tenant, intent.trace_id, intent.id, *stage)])
    return unreadable_ids


async def charge_lost_releases(gateway: Gateway) -> bool:
    """Charge some overridden intents to their budgets, and return whether there were any. It waits for a policy."""
    async with transaction(gateway.engine) as connection:
        if not await connection.fetchval(_ANY_UNCHARGED, list(gateway.actions)):
            return False
    return await gateway.through_gate(partial(_charge_intents, gateway.actions))


async def _charge_intents(actions: Actions, gate: Gate) -> bool:
    if not gate.has_policy:
        return False
    updates = []
    for row in await gate.driver.fetch(_LOCK_UNCHARGED, list(actions)):
        case = Case(
            group=actions[row["action"]].group,
            proposer=(await read_key(gate.driver, row["proposer"])).principal,
            **{name: row[name] for name in ("action", "tenant", "reference", "account", "amount_minor", "currency")},
        )
        updates.append((row["id"], gate.charge_past_release(case)))
    await gate.driver.executemany(_SET_COUNTERS, updates)
    return bool(updates)


class LostSendWorker(Worker):
    """Follows the send log, and reopens each unreleased intent whose effect it shows as sent."""

    name = "gateway send log"
    longest_pause_s = shortest_pause_s = 1

    def __init__(self, gateway: Gateway, send_log: SendLog) -> None:
        self._gateway = gateway
        self._send_log = send_log
        self._unreadable_ids: set[str] = set()

    async def step(self) -> bool:
        await self._send_log.find_lost_events()
        async with transaction(self._gateway.engine) as connection:
            sent_ids = {row[0].hex for row in await connection.fetch(_FIND_SENT)}
            intent_ids = sorted(sent_ids - self._unreadable_ids)[:_BATCH_SIZE]
            unreadable_ids = await _reopen_intents(connection, self._gateway.actions, intent_ids) if intent_ids else ()
        for intent_id in unreadable_ids:
            log.error("intent %s was sent before a restore, but no loaded action accepts its params", intent_id)
        self._unreadable_ids.update(unreadable_ids)
        return bool(intent_ids)
