"""Outside calls whose outcome only a person can tell."""

from starlette.responses import Response

from counterfoil.console.pages.approvals import CARDS
from counterfoil.console.timeline import of_evidence
from counterfoil.console.visit import Refusal, Visit
from counterfoil.consumers.admin import find_operations
from counterfoil.consumers.effects import Call, Hold, calls_of, list_holds
from counterfoil.contracts import CounterfoilError
from counterfoil.gateway import intent_id, is_id, search_intents

_RECHECK = "recheck"


async def show(visit: Visit) -> Response:
    offset = visit.number("offset")
    holds = await list_holds(visit.engine, visit.tenant, CARDS + 1, offset=offset)
    ids = [intent_id(hold.tenant, hold.operation) for hold in holds]
    intents = await search_intents(visit.engine, [hold.tenant for hold in holds], ids=ids, status="held")
    by_name = {(each.tenant, each.intent.key, each.type): each for each in intents}
    cards = [
        (hold, by_name.get((hold.tenant, hold.operation, hold.type)), of_evidence(hold.evidence)) for hold in holds
    ]
    return await visit.page("holds", cards=cards[:CARDS], offset=offset + CARDS if len(cards) > CARDS else None)


async def recheck(visit: Visit) -> Response:
    hold = await _find_hold(visit)
    if hold is None or not await visit.deployment.desk.recheck([hold.id], visit.key.id):
        return await _report_current_state(visit, _RECHECK)
    await visit.audit("HOLD_RECHECKED", hold.tenant, operation=hold.operation, effect=hold.id)
    return await visit.done(f"A worker will look {hold.operation} up again.", "/holds")


async def resolve(visit: Visit) -> Response:
    finding, reason = visit.choice("finding", ("applied", "not applied")), visit.reason()
    hold = await _find_hold(visit)
    if hold is None or visit.number("seen") != len(hold.evidence):
        return await _report_current_state(visit, finding)
    desk, applied = visit.deployment.desk, finding == "applied"
    try:
        await desk.resolve(hold.id, applied=applied, actor=visit.key.id, reason=reason, sends=hold.sends)
    except CounterfoilError:
        # A concurrent request or a worker changed the effect after `_find_hold`.
        return await _report_current_state(visit, finding)
    about = {"operation": hold.operation, "effect": hold.id}
    await visit.audit("HOLD_RESOLVED", hold.tenant, **about, finding=finding, reason=reason)
    return await visit.done(f"Resolved {hold.operation} as {finding}. Nothing was sent.", "/holds")


async def _find_hold(visit: Visit) -> Hold | None:
    effect_id = visit.text("id")
    holds = await list_holds(visit.engine, visit.tenant, only_id=effect_id) if is_id(effect_id) else []
    return next(iter(holds), None)


async def _find_call(visit: Visit) -> tuple[str, Call]:
    """Return the operation key and the form's effect, in any state. Raises `Refusal` if the key cannot see it."""
    if is_id(effect_id := visit.text("id")):
        for tenant, operation in await find_operations(visit.engine, [], effect_id, effect_id):
            for call in await calls_of(visit.engine, tenant, operation) if visit.sees(tenant) else ():
                if call.id == effect_id:
                    return operation, call
    raise Refusal(409, "This call is not held, so nothing was done.")


async def _report_current_state(visit: Visit, requested: str) -> Response:
    """Report an effect that changed after its page was loaded. `requested` is a finding, or `_RECHECK`."""
    operation, call = await _find_call(visit)
    if call.state == "held":
        raise Refusal(409, "More has happened to this call since that page was loaded. Nothing was done: look again.")
    if call.state in ("succeeded", "failed"):
        finding = "applied" if call.state == "succeeded" else "not applied"
        was_resolved = any(event.stage == "RESOLVED" for event in call.evidence)
        outcome = f"{operation} was already {'resolved as' if was_resolved else 'found to be'} {finding}."
        is_as_requested = requested == finding or (requested == _RECHECK and not was_resolved)
    else:
        outcome = f"{operation} is no longer held: a look-up was already requested, and it is now {call.state}."
        is_as_requested = requested == _RECHECK
    return await visit.report_earlier_outcome(outcome, "/holds", is_as_requested=is_as_requested)
