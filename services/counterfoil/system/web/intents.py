"""The routes that read intents and decide on them."""

from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from counterfoil.gateway import (
    ApiKey,
    Gateway,
    Intent,
    Status,
    Watcher,
    approve,
    cancel,
    find_intent,
    is_id,
    list_intents,
    reject,
    review,
    unknown_intent,
)
from counterfoil.system.web import shapes
from counterfoil.system.web.access import Callers, in_time
from counterfoil.system.web.bodies import json_response, read_body
from counterfoil.system.web.openapi import Api

MAX_WAIT_S = 60
MAX_PAGE = 1000
# An intent can exceed 100 KB, so a longer page is read and sent in parts.
_ROWS_PER_QUERY = 100


async def _intent_id(id: str) -> str:
    if not is_id(id):
        raise unknown_intent()
    return id


Id = Annotated[str, Depends(_intent_id)]


def add_intent_routes(app: Api, gateway: Gateway, callers: Callers, watcher: Watcher) -> None:
    engine, remark = gateway.engine, app.takes(shapes.Remark, required=False)

    @app.get("/v1/intents", response_model=shapes.Intents)
    async def read_intents(
        caller: Annotated[ApiKey, callers.anybody],
        status: Status | None = None,
        before: Annotated[str | None, Query(pattern=shapes.ID_PATTERN)] = None,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    ) -> Response:
        """Newest first. For the next page, give the last id as `before`."""

        async def fetch_part(last_id: str | None, remaining_count: int) -> list[Intent]:
            row_count = min(remaining_count, _ROWS_PER_QUERY)
            return await in_time(list_intents(engine, caller.tenant, status, before=last_id, limit=row_count))

        async def stream_page(part: list[Intent]) -> AsyncIterator[bytes]:
            prefix, remaining_count = b'{"intents":[', limit
            while part:
                yield prefix + msgspec.json.encode(part)[1:-1]
                prefix, remaining_count = b",", remaining_count - len(part)
                has_more = remaining_count and len(part) == _ROWS_PER_QUERY
                part = await fetch_part(part[-1].id, remaining_count) if has_more else []
            yield b"]}"

        intents = await fetch_part(before, limit)
        if len(intents) == _ROWS_PER_QUERY < limit:
            return StreamingResponse(stream_page(intents), media_type="application/json")
        return json_response({"intents": intents})

    @app.get("/v1/intents/{id}", response_model=shapes.Intent)
    async def read_intent(
        caller: Annotated[ApiKey, callers.anybody], id: Id, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
    ) -> Response:
        """Answers as soon as the intent is no longer pending, or after `wait` seconds."""
        if (intent := await in_time(find_intent(engine, caller.tenant, id))) is None:
            raise unknown_intent()
        return json_response(await watcher.outcome(intent, wait))

    @app.post("/v1/intents/{id}/approve", response_model=shapes.Intent, openapi_extra=remark)
    async def approve_intent(request: Request, caller: Annotated[ApiKey, callers.approver], id: Id) -> Response:
        """Releases it, if the evidence, the policy and the budgets still allow."""
        body = await read_body(request, shapes.Remark)
        return json_response(await approve(gateway, caller, id, body.reason))

    @app.post("/v1/intents/{id}/reject", response_model=shapes.Intent, openapi_extra=app.takes(shapes.Rejection))
    async def reject_intent(request: Request, caller: Annotated[ApiKey, callers.approver], id: Id) -> Response:
        body = await read_body(request, shapes.Rejection)
        return json_response(await in_time(reject(engine, caller, id, body.reason)))

    @app.post("/v1/intents/{id}/cancel", response_model=shapes.Intent, openapi_extra=remark)
    async def cancel_intent(
        request: Request, caller: Annotated[ApiKey, callers.among("proposer", "operator")], id: Id
    ) -> Response:
        """Only while it awaits approval."""
        body = await read_body(request, shapes.Remark)
        return json_response(await in_time(cancel(engine, caller, id, body.reason)))

    @app.post("/v1/intents/{id}/review", openapi_extra=app.takes(shapes.Review))
    async def review_intent(request: Request, caller: Annotated[ApiKey, callers.approver], id: Id) -> shapes.Reviewed:
        """Records what really happened to a shadowed intent."""
        body = await read_body(request, shapes.Review)
        return shapes.Reviewed(agreed=await in_time(review(engine, caller, id, **dict(body))))
