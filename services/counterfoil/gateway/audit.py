"""The audit: one row for each stage, written in the transaction of the change that it records."""

from datetime import datetime
from functools import cache, lru_cache
from typing import Any

import msgspec
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.runtime import Appender, Driver, redact, redact_text, transaction

CONTROL_TRACE = "0" * 32
"""Where controls are recorded. No caller can choose it, as it is not a valid W3C trace id."""
SYSTEM = "gateway"
MAX_STAGES = 1000
MAX_DETAIL_BYTES = 66 * 1024
MAX_FIELD_NAMES = 200
MAX_FIELD_CHARS = 100
_MAX_CACHED_CHARS = 500

Row = tuple[str, str, str | None, str, str, str | None, str | None, str | None]
AttemptRow = tuple[*Row, int]

_COLUMNS = {
    "tenant": "text",
    "trace_id": "uuid",
    "intent_id": "uuid",
    "stage": "text",
    "actor": "text",
    "policy_version": "text",
    "rule": "text",
    "detail": "json",
}
record = Appender("gateway.audit", **_COLUMNS).append
record_attempts = Appender("gateway.audit", **_COLUMNS, attempt="integer").append

_TRACE = """
SELECT at, audit.tenant, stage, actor, api_keys.name AS actor_name, replace(intent_id::text, '-', '') AS intent,
       policy_version, rule, coalesce(attempt, CASE stage WHEN 'ATTEMPT_CREATED' THEN 1 END) AS attempt,
       (SELECT replace(effect_id::text, '-', '') FROM gateway.intents WHERE id = intent_id) AS external_key,
       detail::text
FROM (
    SELECT * FROM gateway.audit
    WHERE trace_id = $1 AND tenant = coalesce($2, tenant) AND ($3::uuid IS NULL OR intent_id = $3)
    ORDER BY id {order} OFFSET $4 LIMIT $5
) audit LEFT JOIN gateway.api_keys ON api_keys.id = actor ORDER BY audit.id {order}
"""


class Stage(msgspec.Struct, gc=False):
    at: datetime
    tenant: str
    stage: str
    actor: str
    actor_name: str | None
    intent: str | None
    policy_version: str | None
    rule: str | None
    attempt: int | None
    external_key: str | None
    detail: dict[str, Any] | None


def detail_of(detail: dict[str, object]) -> str:
    """Return redacted JSON for the `detail` column. A proposal goes through `summarize_request` instead."""
    try:
        if len(msgspec.json.encode(detail)) > MAX_DETAIL_BYTES:
            return '{"omitted":"too large"}'
        return msgspec.json.encode(redact(detail)).decode()
    except UnicodeEncodeError:
        return '{"omitted":"not valid Unicode"}'


class _RequestSummary(msgspec.Struct, gc=False):
    key: str | None
    input: dict[str, object]
    fields: tuple[str, ...]
    digest: str | None


def summarize_request(key: str | None, document: object, digest: bytes | None, declared: dict[str, object]) -> str:
    """Return the `detail` of a proposal: `declared`, the names of the fields of `document`, and its `digest`.

    The caller redacts `declared`. No other value is included, since no list of patterns finds all personal data.
    """
    names = tuple(document) if isinstance(document, dict) else ()
    params = document.get("params") if isinstance(document, dict) else None
    param_names = tuple(params) if isinstance(params, dict) else ()
    is_cacheable = len("".join(names + param_names)) <= _MAX_CACHED_CHARS
    field_names = (_format_cached_field_names if is_cacheable else _format_field_names)(names, param_names)
    summary = _RequestSummary(key and redact_text(key), declared, field_names, digest.hex() if digest else None)
    try:
        detail = msgspec.json.encode(summary)
    except UnicodeEncodeError:
        return '{"omitted":"not valid Unicode"}'
    return detail.decode() if len(detail) <= MAX_DETAIL_BYTES else '{"omitted":"too large"}'


def _format_field_names(names: tuple[str, ...], param_names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        prefix + (redact_text(name) if len(name) <= MAX_FIELD_CHARS else "[too long]")
        for prefix, group in (("", names), ("params.", param_names))
        for name in group[:MAX_FIELD_NAMES]
    )


_format_cached_field_names = lru_cache(maxsize=256)(_format_field_names)


@cache
def verdict_of(verdict: str, code: str | None) -> str:
    return detail_of({"verdict": verdict} if code is None else {"verdict": verdict, "code": code})


async def record_control(driver: Driver, tenant: str, actor: str, stage: str, **detail: object) -> None:
    """Something that an operator did, in the driver's transaction."""
    await record(driver, [(tenant, CONTROL_TRACE, None, stage, actor, None, None, detail_of(detail))])


async def read_trace(
    engine: AsyncEngine,
    trace_id: str,
    *,
    tenant: str | None = None,
    intent: str | None = None,
    offset: int = 0,
    limit: int | None = MAX_STAGES,
    newest_first: bool = False,
) -> list[Stage]:
    """Of every tenant and intent, unless one is given."""
    query = _TRACE.format(order="DESC" if newest_first else "ASC")
    async with transaction(engine) as driver:
        await driver.execute("SET LOCAL enable_bitmapscan = off")
        rows = await driver.fetch(query, trace_id, tenant, intent, offset, limit)
    return msgspec.convert(
        [dict(row, detail=row["detail"] and msgspec.json.decode(row["detail"])) for row in rows], list[Stage]
    )
