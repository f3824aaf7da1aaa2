"""Joins the caller's transaction, whichever library opened it."""

import re
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from secrets import token_hex
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import msgspec
from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from counterfoil.contracts import DEFAULT_TENANT, CounterfoilError, check_name

T = TypeVar("T")

LISTENER_CONTEXT = "counterfoil.listener_context"
# The equivalent of ListenerContext.has_underived_key for SQL counterfoil.enqueue.
HAS_UNDERIVED_KEY_SQL = "SELECT current_setting('counterfoil.has_underived_key', true) IS NOT DISTINCT FROM 'on'"

_FIX = 'pass session.connection(bind_arguments={"mapper": YourModel})'
# The connection on which each open session transaction has enqueued or scheduled.
_outbox_connections: WeakKeyDictionary[SessionTransaction, Connection] = WeakKeyDictionary()


class DjangoConnection(Protocol):
    in_atomic_block: bool

    def cursor(self) -> Any: ...


AsyncTransaction = AsyncSession | AsyncConnection | async_scoped_session[Any]
SyncTransaction = Session | Connection | scoped_session[Any] | DjangoConnection
Awaited = Coroutine[Any, Any, T]


class EnqueueError(CounterfoilError):
    pass


@dataclass(slots=True)
class ListenerContext:
    """The defaults and counters of `enqueue` during one listener call.

    The consumer creates one for each call, and stores it in `connection.info[LISTENER_CONTEXT]`.

    Attributes:
        tenant: The default tenant, or None if the call's messages belong to several tenants.
        source: The default `ce_source`.
        may_emit: False in a projection.
        operation_id: The id of the incoming operation, or None if the call has several messages.
        has_underived_key: True once `enqueue` has generated a random key because `operation_id` is None.
            The consumer must then roll the call back, and repeat it with one message at a time.
    """

    tenant: str | None
    source: str
    may_emit: bool
    operation_id: str | None
    has_underived_key: bool = field(default=False, init=False)
    _counts_by_type: dict[str, int] = field(default_factory=dict, init=False)
    _counts_by_savepoint: dict[str, dict[str, int]] = field(default_factory=dict, init=False)

    def generate_key(self, message_type: str) -> str:
        """Return the operation key of the next message of `message_type` that is enqueued without one.

        A repeated call generates the same keys. Each type has its own counter, so a deploy that adds
        a message of another type does not change them.
        """
        if self.operation_id is None:
            self.has_underived_key = True
            return token_hex(16)
        index = self._counts_by_type.get(message_type, 0)
        self._counts_by_type[message_type] = index + 1
        return sha256(f"enqueue\n{self.operation_id}\n{message_type}\n{index}".encode()).hexdigest()[:32]

    def track_savepoints(self, connection: Connection) -> None:
        """Restore the counters if an open savepoint rolls back, so that keys depend only on kept messages."""
        if not self._counts_by_savepoint:
            event.listen(connection, "rollback_savepoint", self._restore_counts)
        savepoint = connection.get_nested_transaction()
        while savepoint is not None:
            self._counts_by_savepoint.setdefault(savepoint._savepoint, dict(self._counts_by_type))
            savepoint = savepoint._previous_nested

    def _restore_counts(self, _connection: Connection, savepoint_name: str, _context: None) -> None:
        self._counts_by_type = self._counts_by_savepoint.get(savepoint_name, self._counts_by_type)

    def build_sql(self) -> str:
        """Return one statement, without parameters, that passes this context to SQL `counterfoil.enqueue`."""
        setting = msgspec.json.encode(
            {
                "tenant": self.tenant,
                "source": self.source,
                "may_emit": self.may_emit,
                "operation_id": self.operation_id,
                "counts": {},
            }
        )
        # An E'' literal has the same meaning for both values of standard_conforming_strings.
        escaped = setting.decode().replace("\\", "\\\\").replace("'", "''")
        return f"SET LOCAL counterfoil.listener = E'{escaped}'"


class Statement:
    """SQL with `:name` parameters."""

    def __init__(self, sql: str) -> None:
        self.for_sqlalchemy = text(sql)
        self.for_django = re.sub(r":(\w+)", r"%(\1)s", sql)


@dataclass(slots=True)
class Joined:
    context: ListenerContext | None
    """None outside a listener."""
    scalar: Callable[[Statement, Mapping[str, object]], Any]
    """Runs a statement, and gives its first value or None."""

    def resolve_tenant(self, tenant: str | None) -> str:
        """Return `tenant` after validation or, if it is None, the default tenant."""
        if tenant is None:
            tenant = DEFAULT_TENANT if self.context is None else self.context.tenant
        if tenant is None:
            raise EnqueueError("tenant= is required, because the listener received messages of several tenants")
        return check_name("tenant", tenant)


def within[T](transaction: AsyncTransaction | SyncTransaction, work: Callable[[Joined], T]) -> T | Awaited[T]:
    """A sync transaction does the work at once, so that no forgotten `await` can lose it."""
    if isinstance(transaction, AsyncSession | AsyncConnection):
        return transaction.run_sync(lambda sync: work(_join_sqlalchemy(sync)))
    if isinstance(transaction, Session | Connection):
        return work(_join_sqlalchemy(transaction))
    if isinstance(transaction, scoped_session | async_scoped_session):
        return within(transaction(), work)
    if hasattr(transaction, "in_atomic_block"):
        return work(_join_django(transaction))
    raise EnqueueError(
        f"there is no transaction to join in a {type(transaction).__name__}:"
        " pass a SQLAlchemy session or connection, or django.db.connection"
    )


def _join_sqlalchemy(session: Session | Connection) -> Joined:
    bind = _get_default_bind(session) if isinstance(session, Session) else None
    # SQLAlchemy would begin one unasked, even after the caller's `with` block, and nobody would commit it.
    if not (session.in_transaction() or (isinstance(bind, Connection) and bind.in_transaction())):
        raise EnqueueError("there is no transaction to join: call this inside begin(), or after your own first write")
    connection = session.connection({"bind": bind}) if isinstance(session, Session) else session
    pooled = connection.connection
    if getattr(pooled.dbapi_connection, "autocommit", False):
        raise EnqueueError("there is no transaction to join: this connection is in AUTOCOMMIT mode")
    context: ListenerContext | None = pooled.info.get(LISTENER_CONTEXT)
    if context is not None and not context.may_emit:
        raise EnqueueError("a projection emits nothing, because a rebuild would emit it all again")
    if isinstance(session, Session):
        # As before a query: the locks of the caller's rows are what puts its messages in order.
        session._autoflush()
        _restrict_writes(session, connection)
    if context is not None and connection.in_nested_transaction():
        context.track_savepoints(connection)

    def scalar(statement: Statement, values: Mapping[str, object]) -> Any:
        result = connection.execute(statement.for_sqlalchemy, values)
        return result.scalar() if result.returns_rows else None

    return Joined(context, scalar)


def _get_default_bind(session: Session) -> Engine | Connection:
    # An override of get_bind can ignore session.binds. _restrict_writes checks the connections that it returns.
    if type(session).get_bind is Session.get_bind and any(bind is not session.bind for bind in session.binds.values()):
        raise EnqueueError(
            f"this session has several binds, so the message could commit apart from your writes: {_FIX}"
        )
    try:
        return session.get_bind()
    except (UnboundExecutionError, AssertionError, AttributeError) as error:
        # An override that routes by mapper, such as ShardedSession's, fails with the last two.
        raise EnqueueError(f"this session's get_bind() returns no bind without a mapper: {_FIX}") from error


def _restrict_writes(session: Session, connection: Connection) -> None:
    """Refuse writes on any other connection than `connection`, now and until the session's transaction ends."""
    transaction = session.get_transaction()
    assert transaction is not None
    _require_single_writer(transaction, _outbox_connections.get(transaction, connection))
    if _outbox_connections.setdefault(transaction, connection) is not connection:
        raise EnqueueError(f"this session's get_bind() returned two binds in one transaction: {_FIX}")


# before_commit precedes the commit's own flush, so both events are needed. They are registered for the class,
# because registering them for each session would slow down enqueue.
@event.listens_for(Session, "before_commit")
@event.listens_for(Session, "after_flush")
def _check_later_writes(session: Session, *_: object) -> None:
    transaction = session.get_transaction()
    if transaction is not None and (connection := _outbox_connections.get(transaction)) is not None:
        _require_single_writer(transaction, connection)


def _require_single_writer(transaction: SessionTransaction, connection: Connection) -> None:
    for other in {entry[0] for entry in transaction._connections.values()}:
        if other is not connection and not _is_read_only_so_far(other):
            raise EnqueueError(
                "this session wrote on a second connection, so the message or effect could commit apart from"
                f" your writes: {_FIX}"
            )


def _is_read_only_so_far(connection: Connection) -> bool:
    """Return whether PostgreSQL confirms that the transaction has written nothing, as on a read replica."""
    if connection.dialect.name != "postgresql" or getattr(connection.connection.dbapi_connection, "autocommit", False):
        return False
    return bool(connection.exec_driver_sql("SELECT pg_current_xact_id_if_assigned() IS NULL").scalar())


def _join_django(connection: DjangoConnection) -> Joined:
    if not connection.in_atomic_block:
        raise EnqueueError("there is no transaction to join: call this inside transaction.atomic() of that database")

    def scalar(statement: Statement, values: Mapping[str, object]) -> Any:
        with connection.cursor() as cursor:
            cursor.execute(statement.for_django, values)
            return (cursor.fetchone() or [None])[0] if cursor.description else None

    return Joined(None, scalar)
