"""The ASGI app: what every request passes through on its way to a page."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import cached_property, partial
from http import HTTPStatus
from typing import Self

from starlette import routing
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from counterfoil.console.deployment import Deployment
from counterfoil.console.pages.signing import is_signed_in_with_submitted_key
from counterfoil.console.routes import ROUTES, Route, may_see
from counterfoil.console.showing import templates
from counterfoil.console.throughput import Throughput
from counterfoil.console.visit import Refusal, Visit
from counterfoil.contracts import ContractError, CounterfoilError
from counterfoil.gateway import Actions, Declined, find_session
from counterfoil.runtime import SchemaError, Settings, Supervisor, describe, is_unreachable
from counterfoil.runtime.supervisor import describe_with_frames

log = logging.getLogger("counterfoil.console")

DEADLINE_S = 60

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self';"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_UNSURE = "If you had asked for an action, look at its result before you repeat it."

templates.globals["may_see"] = may_see


class Console:
    """`app.mount("/console", Console())`. It connects when first asked, so it needs no lifespan.

    While it is entered, it also samples throughput when nobody is looking, and leaving closes its connections.
    `actions` are those of your gateway, if you run one: without them it cannot approve their intents.
    """

    def __init__(self, settings: Settings | None = None, *, actions: Actions | None = None) -> None:
        self._settings = settings
        self._actions = actions or Actions()
        self._entered = AsyncExitStack()
        routes = [routing.Route(each.path, partial(self._answer, each), methods=[each.method]) for each in ROUTES]
        static = routing.Mount("/static", StaticFiles(packages=[("counterfoil.console", "static")]))
        self._app = Starlette(routes=[*routes, static], exception_handlers={HTTPException: self._fail})

    @cached_property
    def _deployment(self) -> Deployment:
        """Made late, so that an app which mounts the console can be imported where no setting is set."""
        return Deployment(self._settings or Settings(), self._actions)

    @cached_property
    def _throughput(self) -> Throughput:
        return Throughput(self._deployment)

    async def __aenter__(self) -> Self:
        self._entered.push_async_callback(self._deployment.close)
        await self._entered.enter_async_context(Supervisor([self._throughput]))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._entered.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Only static files have a tag, and they may be kept as long as it holds.
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        await self._app(scope, receive, send_guarded)

    async def _answer(self, route: Route, request: Request) -> Response:
        visit = Visit(request, self._deployment, self._throughput)
        visit.path = route.path
        try:
            async with asyncio.timeout(DEADLINE_S):
                return await self._admit(route, visit)
        except Exception as error:
            return _failure(visit, error)

    async def _admit(self, route: Route, visit: Visit) -> Response:
        await self._deployment.require_schemas()
        if route.roles is not None:
            visit.session = await find_session(visit.engine, visit.secret)
            if visit.session is None:
                query: dict[str, object] = {"back": visit.here()} if route.method == "GET" else {"undone": 1}
                if route.path == "/sign-out":
                    query = {}
                return RedirectResponse(visit.url("/sign-in", **query), 303)
            if visit.key.role not in route.roles:
                raise Refusal(403, f"This needs a key with the role {' or '.join(route.roles)}, not {visit.key.role}.")
        if route.method == "POST":
            try:
                await visit.read_form()
            except Refusal:
                # The first sign-in replaced the cookie, so a repeat of its form has a stale CSRF token.
                if route.path == "/sign-in" and await is_signed_in_with_submitted_key(visit):
                    return visit.go_back("/")
                raise
        return await route.answer(visit)

    async def _fail(self, request: Request, error: Exception) -> Response:
        visit = Visit(request, self._deployment, self._throughput)
        # A missing static file is raised from within that mount.
        visit.root = visit.root.removesuffix("/static")
        return _failure(visit, error)


def _failure(visit: Visit, error: Exception) -> Response:
    status, explanation = _explain(error)
    return visit.render("failure", status, title=HTTPStatus(status).phrase, explanation=explanation)


def _explain(error: Exception) -> tuple[int, str]:
    if is_unreachable(error):
        log.warning("answered 503 after %s", describe(error))
        return 503, f"The database did not answer. {_UNSURE}"
    match error:
        case Refusal():
            return error.status, str(error)
        case HTTPException():
            return error.status_code, "The console has no such page."
        case ClientDisconnect():
            return 400, "The connection closed before the form ended."
        case SchemaError():
            return 503, "The console's tables are missing or out of date. Run: counterfoil migrate --console"
        case Declined(code="unknown_intent"):
            return 404, "There is no such intent."
        case Declined(code="denied"):
            return 409, f"It was denied, and nothing was released: {error}"
        case CounterfoilError():
            return 400 if isinstance(error, ContractError) else 409, f"That was not done: {error}."
    log.error("answered 500 after %s", describe_with_frames(error))
    return 500, f"The console failed, and its log says why. {_UNSURE}"
