"""Every error as an RFC 9457 problem document."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil.gateway import Declined, Invalid
from counterfoil.runtime import describe, is_contention, is_unreachable
from counterfoil.runtime.supervisor import describe_with_frames
from counterfoil.system.web.memory import OverloadedError

log = logging.getLogger("counterfoil.http")

MEDIA_TYPE = "application/problem+json"

_STATUSES = {"unknown_intent": 404, "denied": 403, "own_proposal": 403, "not_yours": 403}
_FOR_NOW = ("kill_switch", "policy_unavailable", "action_unavailable")
_RETRY = "The outcome is unknown. Sending the same request again, with the same Idempotency-Key, is safe."


class Problem(Exception):
    def __init__(
        self, status: int, code: str, detail: str, *, headers: Mapping[str, str] | None = None, **members: object
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = headers
        self.discreet = detail
        """For the audit."""
        title = HTTPStatus(status).phrase
        self.document = {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}
        self.document |= members

    def response(self) -> Response:
        return Response(json.dumps(self.document), self.status, self.headers, MEDIA_TYPE)


def invalid(error: Invalid) -> Problem:
    problem = Problem(422, "invalid", str(error), fields=error.fields)
    problem.discreet = error.discreet
    return problem


def declined(error: Declined, headers: Mapping[str, str] | None = None, **members: object) -> Problem:
    if intent := error.intent:
        members |= {"intent": intent.id, "intent_status": intent.status, "trace_id": intent.trace_id}
        members |= {"rule": intent.decision.rule} if error.code == "denied" else {}
    if error.code in _FOR_NOW:
        return Problem(
            403, error.code, f"{error}. The same request may pass later.", headers=None, retryable=True, **members
        )
    return Problem(_STATUSES.get(error.code, 409), error.code, str(error), headers=headers, **members)


def _problem_of(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case RequestValidationError():
            return invalid(Invalid.of(error.errors()))
        case Invalid():
            return invalid(error)
        case Declined():
            return declined(error)
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Problem(error.status_code, code, f"{error.detail}: /docs lists the routes", headers=error.headers)
        case OverloadedError():
            log.warning("answered 503 because %s", error)
            detail = f"The request was not processed, because {error}. Send it again."
            return Problem(503, "overloaded", detail, headers={"Retry-After": "1"})
        case ClientDisconnect():
            return Problem(400, "incomplete_body", "the connection closed before the body ended")
    if is_unreachable(error) or is_contention(error):
        log.warning("answered 503 after %s", describe(error))
        return Problem(503, "unavailable", f"The database did not answer. {_RETRY}", headers={"Retry-After": "1"})
    log.error("answered 500 after %s", describe_with_frames(error))
    return Problem(500, "internal", f"The server failed. {_RETRY}")


class _AnswerFailures:
    """Starlette's own last resort raises the error again, and uvicorn then drops the connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            await _problem_of(error).response()(scope, receive, send)


def answer_with_problems(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> Response:
        response = _problem_of(error).response()
        if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
            # Starlette names only the methods of the first route that has this path.
            here = [route for route in app.routes if getattr(route, "path", None) == request.scope["route"].path]
            response.headers["Allow"] = ", ".join(
                sorted(each for route in here for each in getattr(route, "methods", ()))
            )
        return response

    for kind in (Problem, Invalid, Declined, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, answer)
    app.add_middleware(_AnswerFailures)
