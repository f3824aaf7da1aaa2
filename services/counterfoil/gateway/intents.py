"""An intent's id, and intents as they stand."""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal, get_args

import asyncpg
import msgspec
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.contracts import CounterfoilError, contract_of, operation_id
from counterfoil.credits import CreditRequested
from counterfoil.runtime import Driver, connect, transaction

Status = Literal["awaiting_approval", "pending", "held", "fulfilled", "refused", "denied", "cancelled", "shadowed"]

NULL = msgspec.Raw(b"null")
is_id = re.compile(r"[0-9a-f]{32}").fullmatch
_CREDIT_TYPE = contract_of(CreditRequested).type

COLUMNS = """id, status, receipt::text, operation, action, params::text, trace_id, created_at, proposer,
verdict, rule, policy_version, code, reason, reference, model, prompt_revision, evidence::text, expires_at, approver"""

_READ = f"""
SELECT {COLUMNS} FROM gateway.intents_of($1::uuid[])
WHERE tenant = coalesce($2, tenant) AND (status <> 'pending' OR NOT $3)
"""

# Each status of a tenant is one descent of an index, so a page costs the same however many intents there are.
NEWEST = """
SELECT newest.* FROM unnest($1::text[]) AS tenants (name), unnest($2::text[]) AS statuses (name), LATERAL (
    SELECT * FROM gateway.intents
    WHERE {status} = statuses.name COLLATE "C" AND tenant = tenants.name COLLATE "C" AND position < $3 {also}
    ORDER BY position DESC LIMIT $4
) newest
"""
_LIST = f"SELECT {COLUMNS} FROM ({NEWEST.format(status='status', also='')}) page ORDER BY position DESC LIMIT $4"
_SENT = "SELECT id, sent FROM gateway.intents_of($1::uuid[])"
_POSITION = "SELECT position FROM gateway.intents_of(ARRAY[$1::uuid]) WHERE tenant = $2"


class Declined(CounterfoilError):
    """A request about an intent that was not carried out. `intent` is as it stands now."""

    def __init__(self, code: str, detail: str, intent: Intent | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.intent = intent


def unknown_intent() -> Declined:
    return Declined("unknown_intent", "there is no intent with this id")


class Decided(msgspec.Struct, gc=False, omit_defaults=True):
    verdict: str
    """What the policy said to the proposal. The rest is of the latest decision."""
    rule: str
    policy_version: str
    code: str | None = None
    reason: str | None = None


class Intent(msgspec.Struct, gc=False, omit_defaults=True):
    """Documents are kept as JSON text, since most are only passed on: `parsed` reads one."""

    id: str
    status: Status
    receipt: msgspec.Raw
    key: str
    action: str
    params: msgspec.Raw
    trace_id: str
    created_at: datetime
    proposer: str
    decision: Decided
    reference: str | None = None
    model: str | None = None
    prompt_revision: str | None = None
    evidence: msgspec.Raw | None = None
    expires_at: datetime | None = None
    approver: str | None = None

    def denial(self) -> Declined:
        return Declined("denied", self.decision.reason or "denied", self)


def parsed(document: msgspec.Raw | bytes | None) -> Any:
    return None if document is None else msgspec.json.decode(document)


def intent_id(tenant: str, key: str) -> str:
    """Scoped as the ledger's inbox scopes a credit, so that its intent, operation and entry share one id.

    Other actions get the same scope, so a key that is reused for another action is noticed.
    """
    return operation_id("ledger", tenant, _CREDIT_TYPE, key)


def from_row(row: asyncpg.Record) -> Intent:
    """The row starts with `COLUMNS`."""
    id, status, receipt, key, action, params, trace_id, created_at, proposer = row[:9]
    reference, model, revision, evidence, expires_at, approver = row[14:20]
    receipt, decided = NULL if receipt is None else msgspec.Raw(receipt), Decided(*row[9:14])
    return Intent(
        *(id.hex, status, receipt, key, action, msgspec.Raw(params), trace_id.hex, created_at, proposer, decided),
        *(reference, model, revision, evidence and msgspec.Raw(evidence), expires_at, approver),
    )


async def read_intents(
    driver: Driver, ids: Collection[str], *, tenant: str | None = None, only_settled: bool = False
) -> dict[str, Intent]:
    return {row[0].hex: from_row(row) for row in await driver.fetch(_READ, list(ids), tenant, only_settled)}


async def sent_digests(driver: Driver, ids: Collection[str]) -> dict[str, bytes]:
    return {row[0].hex: row[1] for row in await driver.fetch(_SENT, list(ids))} if ids else {}


async def find_intent(engine: AsyncEngine, tenant: str | None, id: str) -> Intent | None:
    """`id` is 32 hex digits. Another tenant's intent is not found."""
    async with connect(engine) as driver:
        return (await read_intents(driver, [id], tenant=tenant)).get(id)


async def list_intents(
    engine: AsyncEngine, tenant: str, status: Status | None = None, *, before: str | None = None, limit: int = 100
) -> list[Intent]:
    """Newest first. `before` is the id of the last one of the previous page."""
    async with transaction(engine) as driver:
        position = 2**63 - 1 if before is None else await driver.fetchval(_POSITION, before, tenant)
        if position is None:
            raise unknown_intent()
        statuses = get_args(Status) if status is None else [status]
        return [from_row(row) for row in await driver.fetch(_LIST, [tenant], statuses, position, limit)]
