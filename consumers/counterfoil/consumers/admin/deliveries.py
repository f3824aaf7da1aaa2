"""What each consumer of one database made of an operation."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.pipeline.replies import find_refusal_details
from counterfoil.consumers.store import inbox
from counterfoil.contracts import Envelope, operation_id
from counterfoil.runtime import connect

# The inbox has no index by operation key. Its id is a hash of the identity, and there are few consumers and types.
LISTENERS = "SELECT name, id_scope, unnest(types) FROM counterfoil.consumers WHERE renamed_to IS NULL"
_HANDLED = """
SELECT encode(uuid_send(id), 'hex') AS id, consumer, type, outcome, handled_at,
       topic, partition, kafka_offset AS offset,
       coalesce((SELECT count FROM counterfoil.duplicates WHERE inbox_id = id), 0) AS duplicates,
       (SELECT count(*) FROM counterfoil.conflicts WHERE inbox_id = id) AS conflicts,
       receipts, refusal_code, refusal_reason
FROM counterfoil.inbox WHERE id = ANY ($1::uuid[]) ORDER BY handled_at, consumer
"""


@dataclass(frozen=True, slots=True)
class Handled:
    id: str
    """In the inbox, and as `inbox_id` among parked messages."""
    consumer: str
    type: str
    outcome: str
    """applied, refused or parked"""
    handled_at: datetime
    topic: str
    partition: int
    offset: int
    duplicates: int
    """Those that arrived live. A replay is not counted."""
    conflicts: int
    receipts: list[Envelope]
    refusal_code: str | None = None
    """None unless the outcome is `refused`. It is `dismissed` for a dead letter that an operator dismissed."""
    refusal_reason: str | None = None
    """It can quote the payload, so it is not for logs."""


async def deliveries(engine: AsyncEngine, tenant: str, operation: str) -> list[Handled]:
    async with connect(engine) as driver:
        listeners = await driver.fetch(LISTENERS)
        ids = [operation_id(id_scope, tenant, type, operation) for _, id_scope, type in listeners]
        rows = await driver.fetch(_HANDLED, ids)
    names = {id_scope: name for name, id_scope, _ in listeners}
    return [_build_handled(dict(row, consumer=names[row["consumer"]])) for row in rows]


def _build_handled(columns: dict[str, Any]) -> Handled:
    receipts = columns["receipts"] = inbox.unpack_receipts(columns["receipts"])
    # Format version 1 stored the code and reason only in the notice.
    if columns["refusal_code"] is None and (refusal := find_refusal_details(receipts)):
        columns |= {"refusal_code": refusal.code, "refusal_reason": refusal.reason}
    return Handled(**columns)
