"""The routes of a worker in any language."""

from collections.abc import Set
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Path, Request, Response
from pydantic import BaseModel, Field

from counterfoil.consumers import Refused
from counterfoil.consumers.effects import (
    Applied,
    Desk,
    Failed,
    Indeterminate,
    Mismatch,
    NotApplied,
    NotSent,
    Outcome,
    Pending,
    Unknown,
)
from counterfoil.consumers.effects.outcomes import MAX_WATCH_S
from counterfoil.credits import Label
from counterfoil.gateway import ApiKey
from counterfoil.system.web import shapes
from counterfoil.system.web.access import Callers, in_time
from counterfoil.system.web.bodies import MAX_BODY_BYTES, json_response, read_body
from counterfoil.system.web.openapi import Api
from counterfoil.system.web.problems import Problem

Id = Annotated[str, Path(pattern=shapes.ID_PATTERN)]


class Claim(shapes.Body):
    types: list[Label] = Field(min_length=1, max_length=100)
    limit: int = Field(default=1, ge=1, le=1000)


class Heartbeat(shapes.Body):
    fence: int


class Completion(Heartbeat):
    outcome: Literal[
        "applied", "pending", "failed", "mismatch", "not_sent", "refused", "unknown", "not_applied", "indeterminate"
    ] = Field(
        description="`refused` counts only for a call; the last two count only for a look-up. Otherwise it is unknown."
    )
    result: dict[str, Any] | None = None
    code: Label = "refused"
    reason: str = ""
    watch_s: float = Field(default=0, ge=0, le=MAX_WATCH_S, description="For how long `applied` can become `failed`.")
    retry_after_s: float = Field(default=0, ge=0, description="The minimum delay after `not_sent`.")

    def told(self) -> Outcome:
        outcomes: dict[str, Outcome] = {
            "applied": Applied(self.result, self.watch_s),
            "pending": Pending(self.reason),
            "failed": Failed(self.reason, self.code),
            "mismatch": Mismatch(self.reason),
            "not_sent": NotSent(self.reason, self.retry_after_s),
            "refused": Refused(self.reason, code=self.code),
            "unknown": Unknown(self.reason),
            "not_applied": NotApplied(self.reason),
            "indeterminate": Indeterminate(self.reason),
        }
        return outcomes[self.outcome]


class Task(BaseModel):
    id: str = Field(description="Also the idempotency key for the provider.")
    fence: int
    kind: Literal["call", "look_up"]
    tenant: str
    type: str
    operation: str
    request: dict[str, Any]
    attempt: int
    first_sent_at: datetime
    deadline_at: datetime
    deadline_s: float = Field(description="Counted, like the lease, from before the claim was sent.")
    lease_s: float
    trace: dict[str, str] = Field(description="The W3C headers of the trace that scheduled it, if any.")


class Tasks(BaseModel):
    tasks: list[Task]


def add_effect_routes(app: Api, desk: Desk, callers: Callers, served_here: Set[str]) -> None:
    """No key can claim, and so misreport, a type that this process has a provider for."""
    worker = callers.among("worker")

    @app.post("/v1/effects/claim", response_model=Tasks, openapi_extra=app.takes(Claim))
    async def claim_effects(request: Request, caller: Annotated[ApiKey, worker]) -> Response:
        """Leases due calls and look-ups of the key's tenant. Claim only what you can start at once."""
        body = await read_body(request, Claim)
        return json_response(
            {"tasks": await in_time(desk.claim(set(body.types) - served_here, body.limit, caller.id, caller.tenant))}
        )

    @app.post("/v1/effects/{id}/heartbeat", status_code=204, openapi_extra=app.takes(Heartbeat))
    async def extend_lease(request: Request, caller: Annotated[ApiKey, worker], id: Id) -> None:
        """On 409, cancel the work."""
        body = await read_body(request, Heartbeat)
        if not await in_time(desk.heartbeat(id, body.fence, caller.id, caller.tenant)):
            raise _lease_lost()

    @app.post("/v1/effects/{id}/complete", status_code=204, openapi_extra=app.takes(Completion))
    async def complete_effect(request: Request, caller: Annotated[ApiKey, worker], id: Id) -> None:
        """On 409 nothing was recorded, and there is nothing more to do."""
        body = await read_body(request, Completion, 2 * MAX_BODY_BYTES)
        if not await in_time(desk.complete({(id, body.fence): body.told()}, caller.id, caller.tenant)):
            raise _lease_lost()


def _lease_lost() -> Problem:
    return Problem(409, "lease_lost", "this fence holds no live lease; drop the task, and do not report it as failed")
