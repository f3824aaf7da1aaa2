"""Turns proposals into intents, any number in one transaction."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

import msgspec

from counterfoil.gateway import audit, lineage
from counterfoil.gateway.actions import Actions
from counterfoil.gateway.gate import Gate, Gateway, Ruling
from counterfoil.gateway.intents import NULL, Decided, Declined, Intent, parsed, read_intents, sent_digests
from counterfoil.gateway.lost_releases import override_statuses
from counterfoil.gateway.outcomes import UNRELEASED_STATUSES
from counterfoil.gateway.proposals import Proposal
from counterfoil.gateway.shadow import count_shadowed
from counterfoil.runtime import Appender

# No ON CONFLICT: the loser of a race for a key starts again, and finds a repeat.
_INTENTS = Appender(
    "gateway.intents",
    **dict.fromkeys(("id", "trace_id", "effect_id"), "uuid"),
    **dict.fromkeys(("tenant", "operation", "proposer", "action", "reference", "model", "prompt_revision"), "text"),
    **dict.fromkeys(("params", "evidence"), "json"),
    account="text",
    amount_minor="bigint",
    currency="text",
    type="text",
    **dict.fromkeys(("fingerprint", "sent", "digest"), "bytea"),
    **dict.fromkeys(("created_at", "expires_at"), "timestamptz"),
    **dict.fromkeys(("status", "verdict", "rule", "policy_version", "code", "reason", "counters"), "text"),
)


class Accepted(msgspec.Struct, gc=False):
    """The key has an intent, which may be a denied one."""

    intent: Intent
    replayed: bool


class Changed(msgspec.Struct, gc=False):
    """The key already names an intent with other values in these fields."""

    intent: Intent
    fields: list[str]


class TurnedAway(msgspec.Struct, gc=False):
    """Nothing could be decided. The key is still free."""

    why: Declined
    trace_id: str


Result = Accepted | Changed | TurnedAway


async def accept(gateway: Gateway, proposals: Sequence[Proposal]) -> list[Result]:
    """One result for each proposal. After an error they may have committed, and are safe to propose again."""
    return await gateway.through_gate(partial(_accept, gateway.actions, proposals)) if proposals else []


async def _accept(actions: Actions, proposals: Sequence[Proposal], gate: Gate) -> list[Result]:
    intents = await read_intents(gate.driver, {proposal.id for proposal in proposals})
    sent = await sent_digests(gate.driver, intents)
    new: dict[str, Proposal] = {}
    for proposal in proposals:
        if proposal.id not in intents and not gate.closed_to(proposal.case.tenant, proposal.case.group):
            new.setdefault(proposal.id, proposal)
    rulings = dict(zip(new, await gate.rule_on(list(new.values())), strict=True))

    results: list[Result] = []
    stages: list[audit.Row] = []
    for proposal in proposals:
        if (intent := intents.get(proposal.id)) is not None:
            results.append(_repeat(proposal, intent, sent[proposal.id], stages))
        elif new.get(proposal.id) is proposal:
            intent = intents[proposal.id] = _intent(proposal, rulings[proposal.id], gate.now)
            sent[proposal.id] = proposal.sent
            stages += _stages(proposal, rulings[proposal.id])
            results.append(Accepted(intent, replayed=False))
        else:
            results.append(_turn_away(proposal, gate, stages))

    # Sorted, so that two transactions cannot each wait for a key of the other's.
    await _INTENTS.append(gate.driver, [_row(new[id], rulings[id], gate.now) for id in sorted(new)])
    await audit.record(gate.driver, stages)
    await count_shadowed(gate.driver, [new[id].case for id, ruling in rulings.items() if ruling.status == "shadowed"])

    # After a restore, a caller's retry may be denied although the first request was paid. It must not be told so.
    unreleased_ids = [id for id, ruling in rulings.items() if ruling.status in UNRELEASED_STATUSES]
    if overridden_ids := await override_statuses(gate.driver, actions, unreleased_ids):
        overridden = await read_intents(gate.driver, overridden_ids)
        for result in results:
            if not isinstance(result, TurnedAway):
                result.intent = overridden.get(result.intent.id, result.intent)
    return results


def _intent(proposal: Proposal, ruling: Ruling, now: datetime) -> Intent:
    case, evidence = proposal.case, proposal.evidence
    decided = Decided(ruling.verdict, ruling.rule, ruling.policy_version, ruling.code, ruling.reason)
    return Intent(
        *(proposal.id, ruling.status, NULL, proposal.key, case.action, msgspec.Raw(proposal.params), proposal.trace_id),
        *(now, proposal.proposer, decided, case.reference, case.model, proposal.prompt_revision),
        *(None if evidence is None else msgspec.Raw(evidence), ruling.expires_at),
    )


def _row(proposal: Proposal, ruling: Ruling, now: datetime) -> tuple[object, ...]:
    case, evidence = proposal.case, proposal.evidence
    digest = proposal.digest() if ruling.expires_at or proposal.action.effect else None
    return (
        *(proposal.id, proposal.trace_id, proposal.effect_id),
        *(case.tenant, proposal.key, proposal.proposer, case.action, case.reference),
        *(case.model, proposal.prompt_revision, proposal.params.decode(), evidence and evidence.decode()),
        *(case.account, case.amount_minor, case.currency, proposal.action.contract.type, proposal.fingerprint),
        *(proposal.sent, digest, now, ruling.expires_at, ruling.status),
        *(ruling.verdict, ruling.rule, ruling.policy_version, ruling.code, ruling.reason, ruling.counters),
    )


def _stages(proposal: Proposal, ruling: Ruling) -> list[audit.Row]:
    tenant, trace_id, id, proposer = proposal.case.tenant, proposal.trace_id, proposal.id, proposal.proposer
    version, rule, verdict = ruling.policy_version, ruling.rule, audit.verdict_of(ruling.verdict, ruling.code)
    asked_in = lineage.asked_in(proposal) if ruling.expires_at else None
    return [
        (tenant, trace_id, id, "REQUEST_RECEIVED", proposer, version, rule, proposal.audited),
        (tenant, trace_id, id, "VALIDATED", proposer, version, rule, None),
        (tenant, trace_id, id, "POLICY_DECIDED", audit.SYSTEM, version, rule, verdict),
        (tenant, trace_id, id, ruling.stage, audit.SYSTEM, version, rule, asked_in),
    ]


def _turn_away(proposal: Proposal, gate: Gate, stages: list[audit.Row]) -> TurnedAway:
    why = gate.closed_to(proposal.case.tenant, proposal.case.group)
    assert why is not None
    about = proposal.case.tenant, proposal.trace_id, proposal.id
    stages += [
        (*about, "REQUEST_RECEIVED", proposal.proposer, None, None, proposal.audited),
        (*about, "VALIDATED", proposal.proposer, None, None, None),
        (*about, "TURNED_AWAY", audit.SYSTEM, None, f"@{why.code}", None),
    ]
    return TurnedAway(why, proposal.trace_id)


def repeat_stage(tenant: str, proposer: str, intent: Intent, changed: str | None = None) -> audit.Row:
    stage, decided = "REPEATED" if changed is None else "KEY_REUSED", intent.decision
    return tenant, intent.trace_id, intent.id, stage, proposer, decided.policy_version, decided.rule, changed


def _repeat(proposal: Proposal, intent: Intent, sent: bytes | None, stages: list[audit.Row]) -> Accepted | Changed:
    # The same request is a repeat even if a default, such as the time, comes out differently now.
    fields = [] if proposal.sent == sent else _differences(proposal, intent)
    stages.append(repeat_stage(proposal.case.tenant, proposal.proposer, intent, proposal.audited if fields else None))
    return Changed(intent, fields) if fields else Accepted(intent, replayed=True)


def _differences(proposal: Proposal, intent: Intent) -> list[str]:
    """The model and the prompt may differ: a retry can fall to another, and the first stays on record."""
    if proposal.case.action != intent.action:
        return ["action"]
    fields = []
    if proposal.params != bytes(intent.params):
        given, stored = parsed(proposal.params), parsed(intent.params)
        fields = [f"params.{name}" for name in given | stored if given.get(name) != stored.get(name)]
    if proposal.case.reference != intent.reference and not proposal.action.takes_reference:
        fields.append("reference")
    if parsed(proposal.evidence) != parsed(intent.evidence):
        fields.append("evidence")
    return fields
