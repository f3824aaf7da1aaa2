"""All that is recorded of one operation, gathered from every database."""

import re
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.console.visit import Visit
from counterfoil.consumers.admin import (
    Handled,
    ParkedMessage,
    Unsent,
    deliveries,
    find_operations,
    parked_copies,
    unsent,
)
from counterfoil.consumers.effects import Call, calls_of
from counterfoil.contracts import Envelope, headers_of
from counterfoil.gateway import Found, Stage, intent_id, parsed, read_trace, search_intents

MAX_STAGES_SHOWN = 300
MAX_RECEIPTS_FOLLOWED = 10

# A receipt's operation key is the id of the request's inbox entry or effect, with a suffix.
_RECEIPT_ID = re.compile(r"(?P<request>[0-9a-f]{32})(?:-\d+|\.applied|(?P<notice>[-.]refused|-conflict-[0-9a-f]+))")


@dataclass
class Journey:
    """Where the messages of one operation key have got to. Each is paired with its database's name."""

    unsent: list[tuple[str, Unsent]] = field(default_factory=list)
    handled: list[tuple[str, Handled]] = field(default_factory=list)
    parked: list[tuple[str, ParkedMessage]] = field(default_factory=list)

    @property
    def awaited(self) -> list[tuple[str, Unsent]]:
        """What is unsent, less duplicates of what has been handled. One key may name messages of several types."""
        done = {each.type for _, each in self.handled}
        return [(database, each) for database, each in self.unsent if each.type not in done]

    @property
    def stuck(self) -> list[tuple[str, ParkedMessage]]:
        return [(database, each) for database, each in self.parked if each.state != "dismissed"]


@dataclass(frozen=True)
class Receipt:
    id: str
    type: str
    data: bytes | None
    journey: Journey


@dataclass(frozen=True)
class History:
    tenant: str
    key: str
    found: Found | None
    """Only what came through the gateway has an intent."""
    stages: list[Stage]
    request: Journey
    calls: list[Call]
    receipts: list[Receipt]
    request_key: str | None
    """If this is a receipt, the key of the operation that it answers. None if that is not recorded."""

    @property
    def is_receipt(self) -> bool:
        match = None if self.found else _RECEIPT_ID.fullmatch(self.key)
        return match is not None and bool(self.request_key or match["notice"])

    @property
    def state(self) -> str | None:
        """None if nothing is known of it. Where consumers differ, the one that has got least far counts."""
        if self.found:
            return self.found.intent.status
        states = [
            *(each.state for _, each in self.request.stuck),
            *(each.state for each in self.open_calls),
            *("unsent" for _ in self.request.awaited),
            *(each.state for each in self.calls),
            *sorted((each.outcome for _, each in self.request.handled), reverse=True),
            *(each.state for _, each in self.request.parked),
        ]
        state = next(iter(states), None)
        # A consumer applies a refusal's receipt too, so "applied" would misstate the operation's outcome.
        return "delivered" if state == "applied" and self.is_receipt else state

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.calls if call.state not in ("succeeded", "failed")]

    @property
    def duplicates(self) -> int:
        repeats = sum(each.stage == "REPEATED" for each in self.stages)
        return repeats + sum(each.duplicates for _, each in self.request.handled)

    @property
    def refusal(self) -> str | None:
        """Why a consumer or a provider said no."""
        if self.found and self.state == "refused":
            return str(parsed(self.found.intent.receipt)["reason"])
        return next((handled.refusal_reason for _, handled in self.request.handled if handled.refusal_reason), None)

    @property
    def stages_are_cut(self) -> bool:
        return len(self.stages) == MAX_STAGES_SHOWN


async def read_history(visit: Visit, tenant: str, key: str) -> History:
    id = intent_id(tenant, key)
    found = next(iter(await search_intents(visit.engine, [tenant], ids=[id])), None)
    stages = []
    if found:
        stages = await read_trace(visit.engine, found.intent.trace_id, tenant=tenant, intent=id, limit=MAX_STAGES_SHOWN)
    request = await _journey(visit, tenant, key)
    sent = [receipt for _, each in request.handled for receipt in each.receipts]
    receipts = [await _receipt(visit, tenant, each) for each in sent[:MAX_RECEIPTS_FOLLOWED]]
    calls = await calls_of(visit.engine, tenant, key)
    request_key = None if found else await _find_request_key(visit, tenant, key)
    return History(tenant, key, found, stages, request, calls, receipts, request_key)


async def _find_request_key(visit: Visit, tenant: str, receipt_id: str) -> str | None:
    """Return the key of the operation that `receipt_id` answers, or None if it is no receipt's id."""
    if (match := _RECEIPT_ID.fullmatch(receipt_id)) is None:
        return None
    request_id = match["request"]
    for found in await search_intents(visit.engine, [tenant], ids=[request_id]):
        return found.intent.key
    by_database = await visit.ask_each(partial(find_operations, tenants=[], key=request_id, id=request_id))
    return next((key for names in by_database.values() for owner, key in names if owner == tenant), None)


async def _receipt(visit: Visit, tenant: str, sent: Envelope) -> Receipt:
    headers = {name: value.decode() for name, value in headers_of(sent.attributes)}
    journey = await _journey(visit, tenant, headers["ce_operation"])
    return Receipt(headers["ce_id"], headers["ce_type"], sent.data, journey)


async def _journey(visit: Visit, tenant: str, key: str) -> Journey:
    async def read(engine: AsyncEngine) -> tuple[list[Unsent], list[Handled], list[ParkedMessage]]:
        # In the order that a message travels, so that one which moves meanwhile is not missed.
        return (
            await unsent(engine, key),
            await deliveries(engine, tenant, key),
            await parked_copies(engine, tenant, key),
        )

    journey = Journey()
    for database, (waiting, handled, parked) in (await visit.ask_each(read)).items():
        journey.unsent += [(database, each) for each in waiting if each.tenant == tenant]
        journey.handled += [(database, each) for each in handled]
        journey.parked += [(database, each) for each in parked]
    return journey
