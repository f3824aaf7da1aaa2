"""Finds the idempotency keys that a tenant has used, including those that differ only by letter case or zeros."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.gateway.intents import intent_id
from counterfoil.runtime import transaction

_is_zero_padded_decimal = re.compile(r"[0-9]+[.,][0-9]*[1-9]0+").fullmatch
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")

# The branches find the key itself, its normal form, and every other spelling. Both ids derive from the tenant.
_FIND_USED_KEYS = """
SELECT requested.key, used.operation, used.created_at,
       CASE WHEN used.status = 'fulfilled' THEN coalesce(
           (SELECT min(received_at) FROM gateway.receipts WHERE intent_id = used.id AND kind = 'applied'),
           used.created_at
       ) END AS paid_at
FROM unnest($2::text[], $3::uuid[], $4::text[], $5::uuid[]) AS requested (key, id, normalized_key, normalized_id),
LATERAL (
    SELECT 1 AS priority, id, operation, created_at, status FROM gateway.intents WHERE id = requested.id
    UNION ALL
    SELECT 2, id, operation, created_at, status FROM gateway.intents WHERE id = requested.normalized_id
    UNION ALL
    SELECT 2, id, operation, created_at, status FROM gateway.intents
    WHERE tenant = $1 AND gateway.normalize_key(operation) COLLATE "C" = requested.normalized_key
      AND operation <> gateway.normalize_key(operation)
    ORDER BY priority, created_at LIMIT 1
) used
"""


@dataclass(frozen=True, slots=True)
class UsedKey:
    """The intent that a requested `key` matches. `used_key` equals `key` whenever that exact key has an intent."""

    key: str
    used_key: str
    created_at: datetime
    paid_at: datetime | None
    """When the gateway received the receipt. None unless the intent is fulfilled."""


def normalize_key(key: str) -> str:
    """Return an ASCII `key` in lower case, without the leading zeros of each number or a decimal's trailing zeros."""
    return _LEADING_ZEROS.sub("", key.rstrip("0") if _is_zero_padded_decimal(key) else key.lower())


async def find_used_keys(engine: AsyncEngine, tenant: str, keys: Sequence[str]) -> list[UsedKey]:
    """Return one match for each of `keys` that has the same normal form as a key that `tenant` has used."""
    normalized_keys = [normalize_key(key) for key in keys]
    ids, normalized_ids = ([intent_id(tenant, key) for key in spellings] for spellings in (keys, normalized_keys))
    async with transaction(engine) as connection:
        rows = await connection.fetch(_FIND_USED_KEYS, tenant, keys, ids, normalized_keys, normalized_ids)
    return [UsedKey(row["key"], row["operation"], row["created_at"], row["paid_at"]) for row in rows]
