"""The kill switch, and pausing a consumer."""

from starlette.responses import Response

from counterfoil.console.health import read_health
from counterfoil.console.visit import Refusal, Visit
from counterfoil.consumers.admin import pause, resume
from counterfoil.contracts import DEFAULT_TENANT
from counterfoil.gateway import EVERY_TENANT, list_keys, list_switches, list_tenants, set_switch

_NEEDS_EVERY_TENANT = f"This reaches other tenants, so it needs an operator's key of tenant {EVERY_TENANT}."


async def show(visit: Visit) -> Response:
    return await visit.page(
        "controls",
        switches=await list_switches(visit.engine, visit.tenant),
        names={key.id: key.name for key in await list_keys(visit.engine, visit.tenant)},
        groups=visit.deployment.gateway.actions.groups,
        tenants=[] if visit.tenant else await _list_known_tenants(visit),
        health=await read_health(visit) if visit.key.role == "operator" else None,
    )


async def switch(visit: Visit) -> Response:
    on = visit.choice("turn", ("on", "off")) == "on"
    tenant, group = visit.text("tenant") or None, visit.text("group") or None
    if visit.tenant not in (None, tenant):
        raise Refusal(403, _NEEDS_EVERY_TENANT)
    if on:
        # A misspelt name would stop nothing, and look as if it had.
        visit.choice("group", ("", *visit.deployment.gateway.actions.groups))
        if visit.tenant is None:
            visit.choice("tenant", ("", *await _list_known_tenants(visit)))
    changed = await set_switch(visit.engine, on, tenant=tenant, group=group, actor=visit.key.id, reason=visit.reason())
    scope = f"{group or 'all actions'} of {tenant or 'every tenant'}"
    notice = f"The kill switch for {scope} {'is now' if changed else 'was already'} {'on' if on else 'off'}."
    return await visit.done(notice, "/controls")


async def _list_known_tenants(visit: Visit) -> list[str]:
    """Return the tenants that have an API key, and the tenant of effects that name none."""
    return sorted({DEFAULT_TENANT, *await list_tenants(visit.engine)})


async def pause_or_resume(visit: Visit) -> Response:
    if visit.tenant is not None:
        raise Refusal(403, _NEEDS_EVERY_TENANT)
    verb, engine, consumer = visit.choice("verb", ("pause", "resume")), visit.database(), visit.text("consumer")
    # The audit may be in another database. Written first, it cannot miss an action that is cut short.
    await visit.audit(f"{verb.upper()}_REQUESTED", consumer=consumer, reason=visit.reason())
    if changed := await (pause if verb == "pause" else resume)(engine, consumer):
        await visit.audit(f"CONSUMER_{verb.upper()}D", consumer=consumer)
    state = "paused" if verb == "pause" else "running"
    return await visit.done(f"Consumer {consumer} {'is now' if changed else 'was already'} {state}.", "/controls")
