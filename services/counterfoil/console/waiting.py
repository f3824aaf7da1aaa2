"""Why an operation has not finished."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from counterfoil.console.health import Health, read_health
from counterfoil.console.history import History, Journey
from counterfoil.console.showing import counted, relative
from counterfoil.console.visit import Visit
from counterfoil.consumers.admin import MAX_UNSENT_READ, ParkedMessage, lane_head, listeners_of
from counterfoil.consumers.effects import OVERDUE_AFTER_S, Call
from counterfoil.gateway import find_intent

_NEXT_STEPS = {
    "scheduled": "It is to be sent to the provider",
    "unknown": "The provider may or may not have applied it. It is to be looked up",
    "pending": "The provider has accepted it and has not finished it. It is to be looked up",
}
_STRANDED = (
    "Nothing more is on its way: its message or its receipt was dismissed, or no receipt echoes its parameters."
    " The timeline shows whether it was applied."
)


@dataclass(frozen=True, slots=True)
class Wait:
    why: str
    remedy: str | None = None
    """The page on which an operator can end it."""


async def why_waiting(visit: Visit, history: History) -> list[Wait]:
    intent = history.found and history.found.intent
    if intent and intent.status == "awaiting_approval" and intent.expires_at:
        return [Wait(f"Rule {intent.decision.rule} asks for an approver. It expires {relative(intent.expires_at)}.")]
    waits = [_for_provider(visit, call) for call in history.open_calls]
    # Only an intent is known to expect an answer. Any other message may have no consumer in these databases.
    expected = history.found.type if history.found and history.state == "pending" and not history.calls else None
    legs = [("The message", history.request, expected)]
    legs += [("Its receipt", receipt.journey, expected and receipt.type) for receipt in history.receipts]
    if expected or any(journey.awaited or journey.stuck for _, journey, _ in legs):
        health = await read_health(visit)
        for leg in legs:
            waits += await _on_its_way(visit, health, *leg)
    # Read again, as its receipt may have arrived while its journey was being read.
    if intent and expected and not waits:
        latest = await find_intent(visit.engine, history.tenant, intent.id)
        return [Wait(_STRANDED)] if latest and latest.status == "pending" else []
    return list(dict.fromkeys(waits))


def _for_provider(visit: Visit, call: Call) -> Wait:
    last = call.evidence[-1] if call.evidence else None
    if call.state == "held":
        return Wait(f"It is held for a person, because {last and last.detail}.", visit.url("/holds"))
    if (datetime.now(UTC) - call.due_at).total_seconds() > OVERDUE_AFTER_S:
        return Wait(f"It fell due {relative(call.due_at)}, and no worker for {call.type} has taken it.")
    if last and last.stage == "POSTPONED":
        return Wait(f"It is postponed: {last.detail}.", visit.url("/controls"))
    if call.state in _NEXT_STEPS:
        return Wait(f"{_NEXT_STEPS[call.state]}; that is due {relative(call.due_at)}.")
    return Wait("A worker is waiting for the provider's answer.")


async def _on_its_way(
    visit: Visit, health: Health, subject: str, journey: Journey, expected_type: str | None
) -> list[Wait]:
    waits = [await _parked(visit, health, subject, database, each) for database, each in journey.stuck]
    for database, message in journey.awaited:
        if message.due_at > datetime.now(UTC):
            waits.append(Wait(f"{subject} is delayed, and falls due {relative(message.due_at)}."))
        else:
            obstacle = _relay_obstacle(health, [database])
            waits.append(Wait(f"{subject} is in the outbox, and not yet in Kafka.{obstacle}"))
    if expected_type and not (waits or journey.handled or journey.parked):
        waits.append(await _unread(visit, health, subject, expected_type))
    return waits


def _relay_obstacle(health: Health, databases: Collection[str]) -> str:
    if health.kafka_is_away:
        return " Kafka is not answering."
    return "" if all(health.relays.get(each, True) for each in databases) else " No relay is running."


def _idle_consumer(visit: Visit, health: Health, subject: str, names: Collection[str]) -> Wait | None:
    for consumer in health.consumers:
        if consumer.name in names and consumer.paused_at:
            return Wait(f"{subject} waits for {consumer.name}, which is paused.", visit.url("/controls"))
        if consumer.name in names and consumer.processes == 0:
            return Wait(f"{subject} waits for {consumer.name}, of which no process is running.")
    return None


async def _parked(visit: Visit, health: Health, subject: str, database: str, message: ParkedMessage) -> Wait:
    page = partial(visit.url, "/dead-letters/letter", database=database)
    if message.state == "waiting":
        head = await lane_head(visit.deployment.databases[database], message.id)
        return Wait(f"{subject} waits at {message.owner} behind an earlier one of its key.", page(id=head))
    if message.due_at is None and message.cause == "no_listener":
        why = f"is a dead letter of {message.owner}, which has no listener for {message.type}, until one is deployed"
    elif message.due_at is None:
        why = f"is a dead letter of {message.owner} ({message.cause}), until an operator retries or dismisses it"
    elif idle := _idle_consumer(visit, health, f"{subject} is parked, and", [message.owner]):
        return idle
    else:
        failed = f" after {counted(message.attempts, 'failed attempt')}" if message.attempts else ""
        why = f"is parked by {message.owner}{failed}. Its next attempt is due {relative(message.due_at)}"
    return Wait(f"{subject} {why}.", page(id=message.id))


async def _unread(visit: Visit, health: Health, subject: str, type: str) -> Wait:
    """It was found nowhere. That puts it in Kafka only if everywhere else could be searched."""
    listeners = (await visit.ask_each(partial(listeners_of, type=type))).values()
    names = {name for each in listeners for name in each}
    if visit.silent_databases:
        return Wait(f"{subject} cannot be followed while a database is not answering.")
    if health.unsent > MAX_UNSENT_READ:
        obstacle = _relay_obstacle(health, health.relays)
        return Wait(f"{subject} may be in the outbox, whose backlog is too long to search.{obstacle}")
    if idle := _idle_consumer(visit, health, subject, names):
        return idle
    for consumer in health.consumers:
        if consumer.name in names and consumer.stopped:
            return Wait(f"{subject} waits for {consumer.name}, which has a stopped partition.", visit.url("/"))
    readers = " or ".join(sorted(names)) or "its consumer"
    return Wait(f"{subject} has been sent, and {readers} has not yet read it.{_relay_obstacle(health, ())}")
