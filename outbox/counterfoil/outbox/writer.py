"""Writes messages to the outbox, in the caller's transaction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from secrets import token_hex
from typing import TypedDict, Unpack, overload

from msgspec.structs import asdict, astuple

from counterfoil.contracts import (
    ContractError,
    Envelope,
    Message,
    check_name,
    contract_of,
    event_time,
    operation_id,
    seal,
)
from counterfoil.outbox.joining import (
    AsyncTransaction,
    Awaited,
    EnqueueError,
    Joined,
    Statement,
    SyncTransaction,
    within,
)
from counterfoil.runtime import Appender, Driver, tracing

# Exclusive. The margin below datetime.max covers rounding, time zones and the offset of the database's clock.
MAX_DUE_TIME = datetime(9999, 1, 1, tzinfo=UTC)

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DEFAULT_SOURCE = "counterfoil"
_COLUMNS = {"topic": "text", "key": "bytea", "data": "bytea", "attributes": "bytea"}
_OUTBOX = Appender("counterfoil.outbox", **_COLUMNS)
_ARRAYS = ", ".join(f"CAST(:{name} AS {type}[])" for name, type in _COLUMNS.items())
_ADD = Statement(f"SELECT counterfoil.outbox_add({_ARRAYS}, CAST(:at AS timestamptz), CAST(:after AS interval))")
# One message with no delay needs nothing but the table's defaults, and the call would cost it a tenth of its speed.
_INSERT = Statement(f"INSERT INTO counterfoil.outbox ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})")


@dataclass(frozen=True, slots=True)
class Operation:
    """A message with its own operation key and, if it differs from the call's, its own tenant."""

    message: Message
    key: str | None = None
    tenant: str | None = None


class Options(TypedDict, total=False):
    tenant: str | None
    source: str | None
    at: datetime | None
    after: timedelta | None


@overload
def enqueue(
    session: AsyncTransaction, message: Message, *, operation: str | None = None, **options: Unpack[Options]
) -> Awaited[str]: ...
@overload
def enqueue(
    session: SyncTransaction, message: Message, *, operation: str | None = None, **options: Unpack[Options]
) -> str: ...
def enqueue(
    session: AsyncTransaction | SyncTransaction,
    message: Message,
    *,
    operation: str | None = None,
    **options: Unpack[Options],
) -> Awaited[str] | str:
    """Have the message published if, and only if, this transaction commits. Returns its operation key.

    Await it if the session is async. Give `operation` whenever your own caller may retry: consumers apply each
    key once. In a listener, the default key is derived from the incoming operation. `at` or `after` holds the
    message back until then, by the database's clock.
    """
    return within(session, lambda joined: _enqueue(joined, [Operation(message, operation)], **options)[0])


@overload
def enqueue_many(
    session: AsyncTransaction, messages: Iterable[Message | Operation], **options: Unpack[Options]
) -> Awaited[list[str]]: ...
@overload
def enqueue_many(
    session: SyncTransaction, messages: Iterable[Message | Operation], **options: Unpack[Options]
) -> list[str]: ...
def enqueue_many(
    session: AsyncTransaction | SyncTransaction, messages: Iterable[Message | Operation], **options: Unpack[Options]
) -> Awaited[list[str]] | list[str]:
    """`enqueue` for any number of messages, in order and in one statement. One bad message stops them all."""
    operations = [each if isinstance(each, Operation) else Operation(each) for each in messages]
    return within(session, lambda joined: _enqueue(joined, operations, **options))


def _enqueue(
    joined: Joined,
    operations: Sequence[Operation],
    tenant: str | None = None,
    source: str | None = None,
    at: datetime | None = None,
    after: timedelta | None = None,
) -> list[str]:
    context = joined.context
    if source is None:
        source = _DEFAULT_SOURCE if context is None else context.source
    else:
        check_name("source", source)
    time = event_time(_compute_due_time(at, after))
    # A due time in the past means now, and the drivers cannot encode the extreme ones.
    at = at and max(at, _UNIX_EPOCH)
    after = after and max(after, timedelta())
    keys, envelopes = [], []
    for operation in operations:
        if not isinstance(operation.message, Message):
            raise ContractError(f"got {type(operation.message).__name__}, not a Message; enqueue_many takes several")
        own_tenant = joined.resolve_tenant(tenant if operation.tenant is None else operation.tenant)
        key = None if operation.key is None else check_name("operation", operation.key)
        if context is None:
            event_id = token_hex(16)
        elif key is None:
            event_id = context.generate_key(contract_of(type(operation.message)).type)
        else:
            event_id = operation_id(f"event {source}", own_tenant, contract_of(type(operation.message)).type, key)
        key = key or event_id
        envelopes.append(seal(operation.message, event_id, source, time, own_tenant, key))
        keys.append(key)
    if tracing.is_on():
        envelopes = [tracing.created(each, tracing.current()) for each in envelopes]
    if len(envelopes) == 1 and at is None and after is None:
        joined.scalar(_INSERT, asdict(envelopes[0]))
    elif envelopes:
        columns = {name: [getattr(each, name) for each in envelopes] for name in _COLUMNS}
        joined.scalar(_ADD, columns | {"at": at, "after": after})
    return keys


def _compute_due_time(at: datetime | None, after: timedelta | None) -> datetime:
    """Validate `at` and `after`, and return the due time by this process's clock."""
    now = datetime.now(UTC)
    if at is not None:
        if after is not None:
            raise ContractError("give at= or after=, not both")
        if not isinstance(at, datetime):
            raise ContractError(f"at must be a datetime, got {type(at).__name__}")
        if at.utcoffset() is None:
            raise ContractError(f"at must be a timezone-aware datetime, got {at.isoformat()}")
        if at >= MAX_DUE_TIME:
            raise ContractError(f"at must be before {MAX_DUE_TIME.isoformat()}, got {at.isoformat()}")
        return max(now, at)
    if after is not None:
        if not isinstance(after, timedelta):
            raise ContractError(f"after must be a timedelta, got {type(after).__name__}")
        if after >= MAX_DUE_TIME - now:
            raise ContractError(f"after must end before {MAX_DUE_TIME.isoformat()}, got {after}")
        return now + max(after, timedelta())
    return now


async def enqueue_sealed(driver: Driver, envelopes: Sequence[Envelope]) -> None:
    """Write envelopes as they are, in the transaction that the driver's connection has open."""
    if not driver.is_in_transaction():
        raise EnqueueError("there is no transaction to join")
    await _OUTBOX.append(driver, list(map(astuple, envelopes)))
