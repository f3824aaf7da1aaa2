"""An operation's history as events in the order of time. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from counterfoil.console.history import History, Journey
from counterfoil.console.showing import counted, tone
from counterfoil.consumers.effects import Evidence
from counterfoil.gateway import Stage
from counterfoil.runtime import redact_text

_TITLES = {
    "REQUEST_RECEIVED": "Proposed",
    "REPEATED": "Proposed again, and absorbed",
    "KEY_REUSED": "Key reused with other parameters, and turned away",
    "RELEASED": "Released to the outbox",
    "DISPATCHING": "Sent to the provider",
    "UNKNOWN": "Outcome unknown",
    "RECONCILING": "Looking it up",
    "RECONCILED": "Looked up",
    "HELD": "Held for a person",
}
_TONES = {
    "good": ("APPROVED", "SUCCEEDED"),
    "warn": ("APPROVAL_REQUESTED", "UNKNOWN", "HELD", "POSTPONED", "LOOK_UP_FAILED", "KILL_SWITCH_ON", "TURNED_AWAY"),
    "bad": ("DENIED", "REJECTED", "REFUSED", "CONFLICT", "KEY_REUSED", "APPROVAL_EXPIRED", "APPROVAL_TURNED_AWAY"),
}
_DECISIONS = ("POLICY_DECIDED", "POLICY_REEVALUATED", "DENIED", "TURNED_AWAY")


@dataclass(frozen=True, slots=True)
class Event:
    at: datetime
    title: str
    tone: str
    facts: dict[str, object] = field(default_factory=dict)
    """Those that are None are not shown."""
    document: object = None


def timeline(history: History) -> list[Event]:
    # A receipt's delivery shares its transaction, and so its time, with the stage that it causes.
    events = [event for receipt in history.receipts for event in _delivered(receipt.journey, is_receipt=True)]
    events += map(of_stage, history.stages)
    events += _delivered(history.request, is_receipt=history.is_receipt)
    audited = {stage.external_key for stage in history.stages}
    for call in history.calls:
        if call.id not in audited:
            events.append(Event(call.scheduled_at, "Scheduled", "plain", {"type": call.type}, call.request))
            events += of_evidence(call.evidence)
    return sorted(events, key=lambda event: event.at)


def of_stage(stage: Stage) -> Event:
    facts: dict[str, object] = {"by": stage.actor_name or stage.actor, "attempt": stage.attempt}
    if stage.stage in _DECISIONS:
        facts |= {"rule": stage.rule, "policy": stage.policy_version}
    detail = stage.detail or {}
    nested = any(isinstance(value, dict | list) for value in detail.values())
    return _event(stage.at, stage.stage, facts if nested else detail | facts, detail if nested else None)


def of_evidence(evidence: Iterable[Evidence]) -> list[Event]:
    return [
        _event(each.at, each.stage, {"note": each.detail, "by": each.actor, "attempt": each.attempt})
        for each in evidence
    ]


def _event(at: datetime, stage: str, facts: dict[str, object], document: object = None) -> Event:
    title = _TITLES.get(stage, stage.replace("_", " ").capitalize())
    return Event(
        at, title, next((tone for tone, stages in _TONES.items() if stage in stages), "plain"), facts, document
    )


def _delivered(journey: Journey, *, is_receipt: bool) -> Iterator[Event]:
    for _, message in journey.unsent:
        yield Event(message.due_at, "In the outbox", "busy", {"type": message.type, "topic": message.topic})
    for _, handled in journey.handled:
        facts: dict[str, object] = {
            "code": handled.refusal_code and redact_text(handled.refusal_code),
            "reason": handled.refusal_reason and redact_text(handled.refusal_reason),
            "type": handled.type,
            "Kafka": f"{handled.topic}[{handled.partition}] at offset {handled.offset}",
            "absorbed": counted(handled.duplicates, "duplicate") if handled.duplicates else None,
            "turned away": counted(handled.conflicts, "conflict") if handled.conflicts else None,
        }
        event_tone = tone(handled.outcome)
        if handled.outcome == "parked":
            title = f"Delivered to {handled.consumer}"
        elif is_receipt and handled.outcome == "applied":
            title, event_tone = f"Receipt taken by {handled.consumer}", "plain"
        else:
            title = f"{handled.outcome.capitalize()} by {handled.consumer}"
        yield Event(handled.handled_at, title, event_tone, facts)
    for _, parked in journey.parked:
        facts = {"cause": parked.cause, "attempts": parked.attempts, "now": parked.state}
        yield Event(parked.parked_at, f"Parked by {parked.owner}", tone(parked.state), facts)
