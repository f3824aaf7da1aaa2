"""Governs the effects that the gateway released: decides again before each send, and follows them in the audit."""

from collections.abc import Sequence

from counterfoil.consumers.effects import Progress, Withheld
from counterfoil.gateway import audit, budgets
from counterfoil.gateway.approvals import proposal_of
from counterfoil.gateway.gate import Gate, Gateway
from counterfoil.gateway.intents import Intent, intent_id, read_intents
from counterfoil.gateway.keys import ApiKey, read_key
from counterfoil.gateway.proposals import OVERSEER
from counterfoil.runtime import Driver

_STATUSES = {"held": "held", "succeeded": "fulfilled", "failed": "refused"}
# The effect of a reopened intent exists only to be looked up: nothing on record authorises a send.
_RELEASE_LOST = Withheld("release_lost", "its release was lost in a restore", final=True)
_PROPOSER_REVOKED = Withheld("proposer_revoked", "the key that proposed it has been revoked", final=True)

_DECIDED = "UPDATE gateway.intents SET rule = $2, policy_version = $3 WHERE id = $1"
_FOLLOW = "UPDATE gateway.intents SET status = $2, receipt = $3, code = $4, reason = $5 WHERE id = $1"
_DIGESTS = "SELECT id, digest, overridden_status FROM gateway.intents_of($1::uuid[])"
_RESERVED = "SELECT counters, amount_minor FROM gateway.intents_of($1::uuid[]) WHERE counters IS NOT NULL"


class ExternalActions:
    """The gateway's `Overseer`."""

    name = OVERSEER

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def permit(self, driver: Driver, effects: Sequence[Progress]) -> list[Withheld | None]:
        gate = await Gate.open(driver, await self._gateway.current_policy())
        intents = await _intents_of(driver, effects)
        proposers = {id: await read_key(driver, id) for id in {intent.proposer for intent in intents}}
        rows = {row[0].hex: row for row in await driver.fetch(_DIGESTS, [intent.id for intent in intents])}
        return [
            _RELEASE_LOST
            if rows[intent.id]["overridden_status"]
            else await self._permit(gate, effect, intent, proposers[intent.proposer], rows[intent.id]["digest"])
            for effect, intent in zip(effects, intents, strict=True)
        ]

    async def _permit(
        self, gate: Gate, effect: Progress, intent: Intent, proposer: ApiKey, digest: bytes
    ) -> Withheld | None:
        # An effect in doubt may have been applied, and sending it again under its key is what establishes that.
        if proposer.revoked_at is not None and not effect.in_doubt:
            return _PROPOSER_REVOKED
        actions = self._gateway.actions
        if closed := gate.closed_to_action(actions, effect.tenant, intent.action):
            return Withheld(closed.code, str(closed), final=False)
        proposal = proposal_of(actions, intent, proposer)
        # What is sent is the stored effect, so a decision on anything else would be worth nothing.
        if proposal is None or proposal.digest() != digest:
            return Withheld("changed", "the action no longer gives the same facts and effect", final=True)
        decision, version = gate.decide(proposal)
        withheld = None
        if decision.verdict == "deny":
            withheld = Withheld(str(decision.code), str(decision.reason), final=True)
        elif decision.shadow or (decision.verdict == "ask" and intent.approver is None):
            withheld = Withheld("policy_tightened", "the policy no longer lets this run unasked", final=True)
        if effect.sends or withheld:
            effect.note("POLICY_REEVALUATED", withheld.code if withheld else "allowed")
        if (decision.rule, version) != (intent.decision.rule, intent.decision.policy_version):
            await gate.driver.execute(_DECIDED, intent.id, decision.rule, version)
        return withheld

    async def observe(self, driver: Driver, effects: Sequence[Progress]) -> None:
        stages: list[audit.AttemptRow] = []
        changes: list[tuple[object, ...]] = []
        unpaid = []
        for effect, intent in zip(effects, await _intents_of(driver, effects), strict=True):
            about, decided = (effect.tenant, intent.trace_id, intent.id), intent.decision
            for note in effect.notes:
                detail = note.detail and audit.detail_of({"note": note.detail})
                row = *about, note.stage, str(effect.holder), decided.policy_version, decided.rule, detail
                stages.append((*row, note.attempt))
            status = _STATUSES.get(effect.state, "pending")
            if effect.notes[-1].stage == "DENIED":
                changes.append((intent.id, "denied", None, effect.code, effect.reason))
            elif status != intent.status:
                changes.append((intent.id, status, effect.receipt and effect.receipt.decode(), None, None))
            if effect.state == "failed":
                unpaid.append(intent.id)
        await audit.record_attempts(driver, stages)
        if changes:
            await driver.executemany(_FOLLOW, changes)
        if unpaid:
            await budgets.free(driver, [(row[0], row[1]) for row in await driver.fetch(_RESERVED, unpaid)])


async def _intents_of(driver: Driver, effects: Sequence[Progress]) -> list[Intent]:
    ids = [intent_id(effect.tenant, effect.operation) for effect in effects]
    found = await read_intents(driver, ids)
    return [found[id] for id in ids]
