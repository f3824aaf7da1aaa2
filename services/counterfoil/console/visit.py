"""One request: who makes it, what it says, and the ways to answer it."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from hashlib import sha256
from hmac import compare_digest
from secrets import token_urlsafe
from typing import TypeVar
from urllib.parse import parse_qsl, quote, urlencode

from sqlalchemy.ext.asyncio import AsyncEngine
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from counterfoil.console.deployment import Deployment
from counterfoil.console.showing import templates
from counterfoil.console.throughput import Throughput
from counterfoil.contracts import DEFAULT_TENANT, check_name
from counterfoil.gateway import EVERY_TENANT, SESSION_S, ApiKey, Session, list_tenants, record_control, set_notice
from counterfoil.runtime import transaction

T = TypeVar("T")

COOKIE = "counterfoil_console"
PAGE_SIZE = 50
MAX_FORM_BYTES = 256 * 1024
MAX_FORM_FIELDS = 100

_is_own_page = re.compile(r"/([a-z][\w/-]*)?(\?[!-~]*)?", re.ASCII).fullmatch


class Refusal(Exception):
    def __init__(self, status: int, explanation: str) -> None:
        super().__init__(explanation)
        self.status = status


class Visit:
    def __init__(self, request: Request, deployment: Deployment, throughput: Throughput) -> None:
        self.request = request
        self.deployment = deployment
        self.engine = deployment.engine
        self.throughput = throughput
        self.root = quote(request.scope.get("root_path", "").rstrip("/"))
        self.path = "/"
        """Of the route, below the root."""
        self.session: Session | None = None
        self.secret = request.cookies.get(COOKIE) or token_urlsafe(32)
        """Before signing in it names no session, and only ties the form to this browser."""
        self.silent_databases: set[str] = set()
        self._form: dict[str, str] = {}

    @property
    def key(self) -> ApiKey:
        assert self.session is not None
        return self.session.key

    @property
    def tenant(self) -> str | None:
        """None for a key that reaches all."""
        return None if self.key.tenant == EVERY_TENANT else self.key.tenant

    def sees(self, tenant: str) -> bool:
        return self.tenant in (None, tenant)

    async def tenants(self) -> list[str]:
        """Those that this page is about."""
        if only := self.tenant or self.text("tenant"):
            return [only]
        return sorted({DEFAULT_TENANT, *await list_tenants(self.engine)})

    @property
    def csrf_token(self) -> str:
        return sha256(f"csrf {self.secret}".encode()).hexdigest()

    async def read_form(self) -> None:
        """Refuses a form that one of our own pages did not send."""
        body = b""
        async for chunk in self.request.stream():
            if len(body := body + chunk) > MAX_FORM_BYTES:
                raise Refusal(413, f"A form is at most {MAX_FORM_BYTES:,} bytes.")
        if body.count(b"&") >= MAX_FORM_FIELDS:
            raise Refusal(413, f"A form has at most {MAX_FORM_FIELDS} fields.")
        self._form = dict(parse_qsl(body.decode(errors="replace")))
        # A neighbouring host or port can plant a cookie, and would then know its token.
        foreign = self.request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign or not compare_digest(self._form.get("csrf", "").encode(), self.csrf_token.encode()):
            raise Refusal(403, "This form is stale, or came from another site. Nothing was done: load the page again.")

    def text(self, name: str) -> str:
        """A field of the form or, failing that, of the URL."""
        value = self._form.get(name, self.request.query_params.get(name, ""))
        if "\0" in value:
            raise Refusal(400, f"The {name} holds a NUL character.")
        return value

    def number(self, name: str, default: int = 0) -> int:
        if not re.fullmatch(r"[0-9]{0,18}", text := self.text(name)):
            raise Refusal(400, f"The {name} must be a whole number.")
        return int(text) if text else default

    def choice(self, name: str, among: Collection[str]) -> str:
        if (value := self.text(name)) not in among:
            raise Refusal(400, f"The {name} must be one of: {', '.join(filter(None, among))}.")
        return value

    def reason(self) -> str:
        if not (reason := self.text("reason").strip()):
            raise Refusal(400, "Give a reason: it goes into the audit.")
        return check_name("the reason", reason)

    def database(self) -> AsyncEngine:
        return self.deployment.databases[self.choice("database", self.deployment.databases)]

    async def ask_each(self, read: Callable[[AsyncEngine], Awaitable[T]]) -> Mapping[str, T]:
        """One that has been silent once is not waited for again."""
        answers = await self.deployment.ask_each(read, skip=self.silent_databases)
        self.silent_databases |= self.deployment.databases.keys() - answers.keys()
        return answers

    async def audit(self, stage: str, tenant: str | None = None, /, **detail: object) -> None:
        """In the audit of the tenant that it concerns, or else of the key's."""
        async with transaction(self.engine) as driver:
            await record_control(driver, tenant or self.key.audit_tenant, self.key.id, stage, **detail)

    def url(self, path: str, **query: object) -> str:
        return self.root + _with_query(path, query)

    def here(self, **changes: object) -> str:
        """This page with some of its filters changed, less the root."""
        return _with_query(self.path, {**self.request.query_params, **changes})

    async def page(self, template: str, **values: object) -> Response:
        response = self.render(template, **values)
        if self.session and self.session.notice:
            await set_notice(self.engine, self.session, None)
        return response

    def render(self, template: str, status: int = 200, /, **values: object) -> Response:
        html = templates.get_template(f"{template}.html").render(visit=self, url=self.url, **values)
        return HTMLResponse(html, status)

    async def done(self, notice: str, path: str) -> Response:
        """Reloading the page that shows the result repeats nothing."""
        assert self.session is not None
        await set_notice(self.engine, self.session, notice)
        return self.go_back(path)

    async def report_earlier_outcome(self, outcome: str, path: str, *, is_as_requested: bool) -> Response:
        """Answer an action whose subject was already decided, as after a double click.

        Raises a 409 `Refusal` with `outcome` unless it is the outcome that this request asked for.
        """
        if not is_as_requested:
            raise Refusal(409, f"{outcome} This request changed nothing.")
        return await self.done(outcome, path)

    def go_back(self, default: str) -> Response:
        back = self.text("back")
        return RedirectResponse(self.root + (back if _is_own_page(back) else default), 303)

    def with_cookie(self, response: Response, secret: str) -> Response:
        # A forged header can only make the cookie stricter.
        https = "https" in (self.request.url.scheme, self.request.headers.get("x-forwarded-proto", "")[:5])
        response.set_cookie(COOKIE, secret, SESSION_S, path=self.root or "/", secure=https, httponly=True)
        return response


def _with_query(path: str, query: Mapping[str, object]) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{path}?{given}" if given else path
