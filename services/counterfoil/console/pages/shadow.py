"""How often what the gateway would have done is what really happened."""

from starlette.responses import Response

from counterfoil.console.pages.approvals import chosen
from counterfoil.console.pages.operations import paged
from counterfoil.console.visit import PAGE_SIZE, Visit
from counterfoil.gateway import LAST_POSITION, Declined, review, search_intents, shadow_report


async def show(visit: Visit) -> Response:
    before, tenants = visit.number("before", LAST_POSITION), await visit.tenants()
    found = await search_intents(visit.engine, tenants, status="shadowed", before=before, limit=PAGE_SIZE + 1)
    return await visit.page("shadow", report=await shadow_report(visit.engine, visit.tenant), **paged(found))


async def review_one(visit: Visit) -> Response:
    intent, happened = (await chosen(visit)).intent, visit.choice("happened", ("yes", "no")) == "yes"
    try:
        agreed = await review(visit.engine, visit.key, intent.id, happened=happened)
    except Declined as error:
        if error.code != "already_reviewed":
            raise
        agreed, would_have_run = bool((await chosen(visit)).agreed), intent.decision.code is None
        outcome = f"{intent.key} was already reviewed: {_describe_agreement(agreed)}."
        is_as_requested = agreed == (happened == would_have_run)
        return await visit.report_earlier_outcome(outcome, "/shadow", is_as_requested=is_as_requested)
    return await visit.done(f"Reviewed {intent.key}: {_describe_agreement(agreed)}.", "/shadow")


def _describe_agreement(agreed: bool) -> str:
    return "the gateway agreed" if agreed else "the gateway did not agree"
