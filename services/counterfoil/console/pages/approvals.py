"""The intents that wait for an approver, and what ends their wait."""

from dataclasses import replace

from starlette.responses import Response

from counterfoil.console.pages.operations import paged
from counterfoil.console.visit import Visit
from counterfoil.gateway import (
    LAST_POSITION,
    Declined,
    Found,
    approve,
    cancel,
    is_id,
    reject,
    search_intents,
    unknown_intent,
)
from counterfoil.runtime import redact_text

CARDS = 20


async def show(visit: Visit) -> Response:
    before, tenants = visit.number("before", LAST_POSITION), await visit.tenants()
    found = await search_intents(visit.engine, tenants, status="awaiting_approval", before=before, limit=CARDS + 1)
    return await visit.page("approvals", **paged(found, CARDS))


async def approve_one(visit: Visit) -> Response:
    try:
        intent = await approve(visit.deployment.gateway, visit.key, (await chosen(visit)).intent.id)
    except Declined as error:
        return await _report_earlier_decision(visit, error, "approved")
    outcome = "It is in shadow, so nothing was released" if intent.status == "shadowed" else "It has been released"
    return await visit.done(f"Approved {intent.key}. {outcome}.", "/approvals")


async def reject_one(visit: Visit) -> Response:
    try:
        intent = await reject(visit.engine, visit.key, (await chosen(visit)).intent.id, visit.reason())
    except Declined as error:
        return await _report_earlier_decision(visit, error, "rejected")
    return await visit.done(f"Rejected {intent.key}.", "/approvals")


async def cancel_one(visit: Visit) -> Response:
    found = await chosen(visit)
    try:
        await cancel(visit.engine, replace(visit.key, tenant=found.tenant), found.intent.id, visit.reason())
    except Declined as error:
        return await _report_earlier_decision(visit, error, "cancelled")
    return await visit.done(f"Cancelled {found.intent.key}.", "/approvals")


async def _report_earlier_decision(visit: Visit, error: Declined, requested_decision: str) -> Response:
    """Report the outcome of an intent that no longer awaits approval. Raises `error` if it has another cause."""
    if error.code != "not_awaiting" or (intent := error.intent) is None:
        raise error
    decision: str
    if intent.status in ("denied", "cancelled"):
        decision = "rejected" if intent.decision.code == "rejected" else intent.status
        reason = f" Reason: {redact_text(intent.decision.reason).rstrip('.')}." if intent.decision.reason else ""
        # A denial can also follow a release, before a resend of its effect.
        consequence = "nothing was applied" if decision == "denied" else "nothing was released"
        outcome = f"{intent.key} was already {decision}, and {consequence}.{reason}"
    else:
        decision = "approved" if intent.approver else "allowed by the policy"
        outcome = f"{intent.key} was already {decision}, and is {intent.status}."
    is_as_requested = decision == requested_decision and intent.status not in ("refused", "held")
    return await visit.report_earlier_outcome(outcome, "/approvals", is_as_requested=is_as_requested)


async def chosen(visit: Visit) -> Found:
    if is_id(id := visit.text("id")):
        for found in await search_intents(visit.engine, await visit.tenants(), ids=[id]):
            return found
    raise unknown_intent()
