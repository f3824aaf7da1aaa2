"""All intents and receipts as streams, read within the driver's open transaction."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any, Literal

import msgspec

from counterfoil.runtime import Driver

_INTENTS = """
SELECT id, tenant, operation, action, type, status, params::text, fingerprint, created_at,
       CASE WHEN receipt_kind <> 'conflict' THEN receipt::text END, overridden_status
FROM gateway.intents ORDER BY id
"""
_RECEIPTS = "SELECT id, intent_id, type, kind, data::text FROM gateway.receipts ORDER BY "
_RECEIPTS_BY = {"id": _RECEIPTS + "id", "intent_id": _RECEIPTS + "intent_id"}


class IntentRecord(msgspec.Struct, gc=False):
    id: str
    tenant: str
    key: str
    action: str
    type: str
    status: str
    params_json: str
    fingerprint: bytes
    created_at: datetime
    outcome_json: str | None
    """Its receipt or refusal."""
    overridden_status: str | None
    """The unreleased status that proof of a release replaced."""


class ReceiptRecord(msgspec.Struct, gc=False):
    id: str
    intent_id: str
    type: str
    """Of the request."""
    kind: str
    """applied, refused or conflict"""
    data: Any


async def all_intents(driver: Driver) -> AsyncIterator[IntentRecord]:
    """In id order."""
    async for id, *columns in driver.cursor(_INTENTS, prefetch=2000):
        yield IntentRecord(id.hex, *columns)


async def all_receipts(driver: Driver, order: Literal["id", "intent_id"]) -> AsyncIterator[ReceiptRecord]:
    async for id, intent_id, type, kind, data in driver.cursor(_RECEIPTS_BY[order], prefetch=2000):
        yield ReceiptRecord(id.hex, intent_id.hex, type, kind, msgspec.json.decode(data))
