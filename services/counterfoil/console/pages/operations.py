"""Finding operations, and the page of one."""

import re
from functools import partial
from typing import Any, get_args

from starlette.responses import Response

from counterfoil.console.history import read_history
from counterfoil.console.timeline import timeline
from counterfoil.console.visit import PAGE_SIZE, Refusal, Visit
from counterfoil.console.waiting import why_waiting
from counterfoil.consumers.admin import find_operations
from counterfoil.gateway import LAST_POSITION, Found, Status, intent_id, read_trace, search_intents

MAX_QUERY_CHARS = 2100

# The id of an intent, entry, effect or trace; a receipt's, which begins with one; or a whole `traceparent`.
_holds_id = re.compile(r"(?:00-)?([0-9a-f]{32})(?:[-.][\w.-]*)?", re.ASCII).fullmatch


async def search(visit: Visit) -> Response:
    text, account, tenants = visit.text("q"), visit.text("account") or None, await visit.tenants()
    if len(text) > MAX_QUERY_CHARS:
        raise Refusal(400, f"A search is at most {MAX_QUERY_CHARS:,} characters.")
    status: Any = visit.choice("status", ("", *get_args(Status))) or None
    before = visit.number("before", LAST_POSITION)
    find = partial(search_intents, visit.engine, tenants, status=status, before=before, limit=PAGE_SIZE + 1)
    others: set[tuple[str, str]] = set()
    trace_id = None
    if not text.strip():
        found = await find(account=account)
    else:
        found, id = [], _id_in(text)
        # Pasting adds spaces, but a key may also have them.
        for spelling in {text, text.strip()}:
            others |= await _operations_named(visit, tenants, spelling, id)
            if account in (None, spelling):
                found += await find(account=spelling)
        named = {(tenant, spelling) for tenant in tenants for spelling in (text, text.strip())} | others
        ids = {intent_id(*name) for name in named}.union([id] if id else [])
        found += await find(ids=ids, trace_id=id, account=account)
        others -= {(each.tenant, each.intent.key) for each in found}
        if status or account or before != LAST_POSITION:
            others.clear()
        if id and int(id, 16) and await read_trace(visit.engine, id, tenant=visit.tenant, limit=1):
            trace_id = id
    histories = [await read_history(visit, *name) for name in sorted(others)[:PAGE_SIZE]]
    return await visit.page(
        "operations",
        **paged(found),
        # The operation that a delivered receipt answers is among the results, and has the outcome.
        others=[history for history in histories if not (history.state == "delivered" and history.request_key)],
        trace_id=trace_id,
        statuses=get_args(Status),
    )


def paged(found: list[Found], size: int = PAGE_SIZE) -> dict[str, object]:
    """A page of them, newest first, and where the next begins. Give it one more than fits."""
    newest = sorted({each.position: each for each in found}.values(), key=lambda each: -each.position)
    return {"found": newest[:size], "before": newest[size - 1].position if len(newest) > size else None}


def _id_in(text: str) -> str | None:
    text = text.strip().lower()
    match = _holds_id(text) or _holds_id(text.replace("-", ""))
    return match[1] if match else None


async def _operations_named(visit: Visit, tenants: list[str], key: str, id: str | None) -> set[tuple[str, str]]:
    answers = await visit.ask_each(partial(find_operations, tenants=tenants, key=key, id=id))
    return {(tenant, key) for each in answers.values() for tenant, key in each if visit.sees(tenant)}


async def show(visit: Visit) -> Response:
    tenant = visit.text("tenant") or visit.tenant or ""
    history = await read_history(visit, tenant, visit.text("key")) if visit.sees(tenant) else None
    if history is None or history.state is None:
        raise Refusal(404, "Nothing is recorded under this key. If its message is in Kafka, no consumer has read it.")
    return await visit.page(
        "operation",
        history=history,
        request_history=history.request_key and await read_history(visit, tenant, history.request_key),
        events=timeline(history),
        waits=await why_waiting(visit, history),
    )
