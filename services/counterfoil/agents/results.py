"""What a model is told. One that takes an open outcome for a failure tries another way, and pays twice."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from counterfoil.client import Intent, Problem

Outcome = Literal["done", "not_done", "open", "recorded_only", "conflict"]

_REPEAT = "repeat this same call later, with the same arguments and the same reference"
_NO_OTHER_WAY = "Never use a new reference or another tool for it"
_OPEN = f"Do not report it as done or as failed. To learn the outcome, {_REPEAT}. {_NO_OTHER_WAY}: it could run twice."
_FINAL = f"This is final. {_NO_OTHER_WAY}: tell the user why."


class _Meaning(NamedTuple):
    outcome: Outcome
    message: str


_UNKNOWN = _Meaning("open", f"OUTCOME UNKNOWN. The action may or may not have been carried out. {_OPEN}")
_MEANINGS = {
    "fulfilled": _Meaning("done", "DONE. The action was carried out once, however often this call was made."),
    "pending": _Meaning("open", f"NO OUTCOME YET. The action was accepted and is in progress. {_OPEN}"),
    "awaiting_approval": _Meaning("open", f"NO OUTCOME YET. The action waits for a person's approval. {_OPEN}"),
    "held": _Meaning("open", f"OUTCOME UNKNOWN. A person must find out whether the action was carried out. {_OPEN}"),
    "shadowed": _Meaning(
        "recorded_only",
        "RECORDED ONLY. This action is in shadow mode: your proposal was recorded for review, and will not be carried"
        f" out. Do not report it as done or as failed. Repeating the call gets the same answer. {_NO_OTHER_WAY}.",
    ),
    "refused": _Meaning("not_done", f"NOT DONE. The system that carries out the action refused it. {_FINAL}"),
    "denied": _Meaning("not_done", f"NOT DONE. The action is not allowed. {_FINAL}"),
    "cancelled": _Meaning("not_done", f"NOT DONE. The action was cancelled before it started. {_FINAL}"),
    # The rest are answers to a call, not statuses of an intent.
    "paused": _Meaning(
        "open", f"NOT STARTED YET. No new action is accepted for now. To try again, {_REPEAT}. {_NO_OTHER_WAY}."
    ),
    "invalid": _Meaning(
        "not_done",
        "INVALID ARGUMENTS. This call started nothing, and says nothing about an earlier one."
        " Correct the arguments and call again, for the same reference.",
    ),
    "conflict": _Meaning(
        "not_done",
        "CONFLICT. This call started nothing: the reference was already used with other arguments. That earlier action"
        " stands, and may have been carried out. To learn its outcome, repeat the call with `earlier_params` and the"
        f" same reference. {_NO_OTHER_WAY}: tell the user.",
    ),
}
_CONFLICT_MESSAGE = (
    "CONFLICT. The system that carries out the action already has this reference with other arguments. That earlier"
    " action stands, and may have been carried out. Do not report it as done or as failed."
    f" {_NO_OTHER_WAY}: tell the user that a person must check it."
)
_BAD_ARGUMENTS = ("invalid", "malformed_json", "too_deep", "too_large")


class Result(BaseModel):
    message: str = Field(description="What happened, and what to do next.")
    outcome: Outcome = Field(description="Only `done` is a success, and only `not_done` is a failure.")
    status: str
    reason: str | None = None
    intent: str | None = Field(default=None, description="The id by which a person can find this action.")
    receipt: dict[str, Any] | None = None
    earlier_params: dict[str, Any] | None = None


def result(status: str, **details: Any) -> Result:
    """A status that this version does not know is an unknown outcome."""
    outcome, message = _MEANINGS.get(status, _UNKNOWN)
    return Result(message=message, outcome=outcome, status=status, **details)


def of_intent(intent: Intent) -> Result:
    if intent.status == "refused" and intent.receipt and intent.receipt.get("code") == "conflict":
        return Result(
            message=_CONFLICT_MESSAGE, outcome="conflict", status="conflict", intent=intent.id, receipt=intent.receipt
        )
    reason = intent.decision.reason if intent.status in ("denied", "awaiting_approval") else None
    return result(intent.status, reason=reason, intent=intent.id, receipt=intent.receipt)


def of_problem(problem: Problem) -> Result:
    if problem.code == "denied":
        status = "denied"
    elif problem.code in _BAD_ARGUMENTS:
        status = "invalid"
    else:
        # A revoked key, for one, says nothing of what an earlier call started.
        status = "paused" if problem.retryable else "unknown"
    return result(status, reason=problem.detail, intent=problem.intent)
