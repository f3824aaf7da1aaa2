"""Records an effect in the caller's transaction."""

from collections.abc import Sequence
from typing import Any, overload

import msgspec
from opentelemetry.trace import SpanContext

from counterfoil.consumers.effects.declaration import Effect
from counterfoil.contracts import (
    ContractError,
    Envelope,
    check_name,
    contract_of,
    fingerprint,
    operation_id,
    same_payload,
    seal,
)
from counterfoil.outbox import EnqueueError
from counterfoil.outbox.joining import AsyncTransaction, Awaited, Joined, Statement, SyncTransaction, within
from counterfoil.runtime import Appender, Driver, tracing

_COLUMNS = {
    "id": "uuid",
    "tenant": "text",
    "type": "text",
    "operation": "text",
    "data": "bytea",
    "fingerprint": "bytea",
    "key": "bytea",
    "replies": "text",
    "overseer": "text",
    "deadline_s": "float8",
    "remembers_s": "float8",
    "max_sends": "integer",
    "first_retry_s": "float8",
    "trace": "bytea",
}
_EFFECTS = Appender("counterfoil.effects", **_COLUMNS)
_VALUES = ", ".join(f"CAST(:{name} AS {type})" for name, type in _COLUMNS.items())
_SCHEDULE = Statement(
    f"INSERT INTO counterfoil.effects ({', '.join(_COLUMNS)}) VALUES ({_VALUES}) ON CONFLICT DO NOTHING RETURNING true"
)
_FINGERPRINT = Statement("SELECT fingerprint FROM counterfoil.effects WHERE id = CAST(:id AS uuid)")


def effect_id(tenant: str, type: str, operation: str, overseer: str = "") -> str:
    return operation_id(f"effect {overseer}", tenant, type, operation)


def effect_row(
    model: type[Effect], sealed: Envelope, tenant: str, operation: str, overseer: str, parent: SpanContext | None = None
) -> tuple[object, ...]:
    contract, terms = contract_of(model), model.terms
    if sealed.data is None:
        raise ContractError(f"{model.__name__} is a tombstone, which gives a provider nothing to act on")
    remembers_s = terms.remembers_key.total_seconds() if terms.remembers_key else 0
    trace = None
    if parent is not None:
        trace = tracing.produced(
            f"schedule {contract.type}", parent, tracing.identity(tenant, contract.type, operation)
        )
    return (
        *(effect_id(tenant, contract.type, operation, overseer), tenant, contract.type, operation),
        *(sealed.data, fingerprint(sealed.data, contract.incidental), sealed.key, contract.replies, overseer),
        *(terms.deadline_s, remembers_s, terms.max_sends, terms.first_retry_s),
        msgspec.json.encode(trace) if trace else None,
    )


async def insert_effects(driver: Driver, rows: Sequence[tuple[object, ...]]) -> None:
    """For a caller that has made sure that they are new."""
    await _EFFECTS.append(driver, rows)


@overload
def schedule(
    session: AsyncTransaction, effect: Effect, *, operation: str, tenant: str | None = None
) -> Awaited[str]: ...
@overload
def schedule(session: SyncTransaction, effect: Effect, *, operation: str, tenant: str | None = None) -> str: ...
def schedule(
    session: AsyncTransaction | SyncTransaction, effect: Effect, *, operation: str, tenant: str | None = None
) -> Awaited[str] | str:
    """Have the provider called if, and only if, this transaction commits. Returns the key that it will be given.

    Await it if the session is async. Scheduling an operation again does nothing or, with another payload, raises
    `EnqueueError`. `operation` is required because a key made up here would differ after a restore.
    """
    if not isinstance(effect, Effect):
        raise ContractError(f"schedule takes an Effect, not {type(effect).__name__}")
    return within(session, lambda joined: _schedule(joined, effect, check_name("operation", operation), tenant))


def _schedule(joined: Joined, effect: Effect, operation: str, tenant: str | None) -> str:
    tenant = joined.resolve_tenant(tenant)
    sealed = seal(effect, "", "", "", tenant, operation)
    values = effect_row(type(effect), sealed, tenant, operation, "", tracing.current() if tracing.is_on() else None)
    row: dict[str, Any] = dict(zip(_COLUMNS, values, strict=True))
    if not joined.scalar(_SCHEDULE, row) and not same_payload(
        bytes(joined.scalar(_FINGERPRINT, row)), row["fingerprint"]
    ):
        raise EnqueueError(f"this {type(effect).__name__} reuses an operation key with another payload")
    return str(row["id"])
