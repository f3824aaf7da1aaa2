"""The session of one listener call, and the handles that it gives out. All of them raise once the call has ended.

Calls share a connection. A task that outlives its call, such as the other branch of a failed `asyncio.gather`,
would otherwise write after the rollback, as part of another message.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any

from sqlalchemy import Connection, Engine, event, orm
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session

from counterfoil.consumers.errors import ListenerError
from counterfoil.runtime import Driver

TRANSACTION_ENDED = "a listener cannot end its transaction: use session.begin_nested() around what may fail"

_CALL_ENDED = "this session belongs to a listener call that has ended: await every task that uses it before returning"
_CALL = "counterfoil.call"
# These decide which transaction a statement runs in, so an application's values do not apply.
_OWN_OPTIONS = {"join_transaction_mode": "rollback_only", "expire_on_commit": False, "autobegin": True}
_TRANSACTION_OPTIONS = ("isolation_level", "postgresql_readonly", "postgresql_deferrable", "logging_token")

CURRENT_CALL: ContextVar[CallSession | None] = ContextVar("counterfoil.call", default=None)
"""Set in the task of a listener call, and so inherited by the tasks that it creates."""


class SharedConnection:
    """The connection and transaction in which the calls of one window run."""

    def __init__(self, connection: AsyncConnection, driver: Driver) -> None:
        assert connection.sync_connection is not None
        self.connection = connection
        self.sync_connection = connection.sync_connection
        self.driver = driver
        self.info = connection.info
        self._transaction = self.sync_connection.get_transaction()
        self._execution_options = self.sync_connection.get_execution_options()
        adapter: Any = self.sync_connection.connection.dbapi_connection
        # SQLAlchemy's asyncpg adapter holds this lock from the prepare of a statement to its last row.
        self._execute_lock = adapter._execute_mutex

    def is_executing(self) -> bool:
        """Return whether a statement is in flight, or queued: the lock is free until its next waiter has resumed."""
        return bool(self._execute_lock.locked() or self._execute_lock._waiters)

    @property
    def is_intact(self) -> bool:
        """Whether the consumer's transaction is still open. Work after its end would commit alone."""
        return bool(self._transaction and self._transaction.is_active) and self.driver.is_in_transaction()

    def reset_execution_options(self) -> None:
        # `Connection.execution_options` changes the connection in place, and can only add.
        self.sync_connection._execution_options = self._execution_options


class CallSession:
    """Owns the `AsyncSession` of one call, made as `sessionmaker` would make it."""

    def __init__(self, shared: SharedConnection, sessionmaker: async_sessionmaker[Any] | None) -> None:
        self.shared = shared
        self.has_ended = False
        self.raw_statement_count = 0
        self._is_connection_guarded = False
        async_class, options, self.application_engine = _read_sessionmaker(sessionmaker)
        self.session = async_class(shared.connection, **options)
        self.session.info[_CALL] = self
        if self.application_engine is not None:
            self.copy_execution_options(self.application_engine)

    @property
    def is_executing(self) -> bool:
        return bool(self.raw_statement_count) or self.shared.is_executing()

    @property
    def is_busy(self) -> bool:
        """Whether a statement is in flight, or a nested transaction is open."""
        return self.is_executing or self.shared.sync_connection.in_nested_transaction()

    def end(self) -> None:
        """Invalidate the session and its handles. If it `is_busy`, close the connection too."""
        if self.has_ended:
            return
        self.has_ended = True
        if self.is_busy:
            self.shared.driver.terminate()
        elif self.session.in_transaction():
            # This does no I/O. It detaches the session, whose `rollback()` would otherwise reach later calls.
            self.session.sync_session.close()
        self.shared.reset_execution_options()

    def require_active(self) -> None:
        if self.has_ended:
            raise ListenerError(_CALL_ENDED)
        if not self.shared.is_intact:
            raise ListenerError(TRANSACTION_ENDED)

    def guard_shared_connection(self) -> None:
        """Make the shared connection itself reject this call's tasks once it has ended. Slows every statement."""
        if not self._is_connection_guarded:
            self._is_connection_guarded = True
            event.listen(self.shared.sync_connection, "before_cursor_execute", self._reject_late_statement)

    def _reject_late_statement(self, *_: object) -> None:
        if self.has_ended and CURRENT_CALL.get() is self:
            raise ListenerError(_CALL_ENDED)

    def copy_execution_options(self, engine: Engine) -> None:
        options = {
            name: value for name, value in engine.get_execution_options().items() if name not in _TRANSACTION_OPTIONS
        }
        if options:
            self.shared.sync_connection.execution_options(**options)


class _BoundSession(Session):
    def get_bind(self, *arguments: Any, **options: Any) -> Connection:
        call: CallSession = self.info[_CALL]
        call.require_active()
        # The application's own `get_bind` may choose an engine that differs in `schema_translate_map`.
        if (chosen := super().get_bind(*arguments, **options)) is not call.shared.sync_connection:
            if call.application_engine is None or chosen.engine.pool is not call.application_engine.pool:
                raise ListenerError(
                    "get_bind chose an engine other than the bind of sessionmaker=,"
                    " and a write there would not commit with the message"
                )
            call.shared.reset_execution_options()
            call.copy_execution_options(chosen.engine)
        return call.shared.sync_connection


class _BoundAsyncSession(AsyncSession):
    @AsyncSession.bind.getter  # type: ignore[attr-defined, untyped-decorator]
    def bind(self) -> Any:
        # A second session on this bind would use the shared connection, with no handle of the call in between.
        if (call := self.info.get(_CALL)) is not None:
            call.guard_shared_connection()
        return super().bind

    async def connection(self, *arguments: Any, **options: Any) -> AsyncConnection:
        await super().connection(*arguments, **options)
        return _CallConnection(self.info[_CALL])


class _CallConnection(AsyncConnection):
    def __init__(self, call: CallSession) -> None:
        # Not `super().__init__`, which would register this handle as the proxy of the shared connection.
        self.engine = call.shared.connection.engine
        self.sync_engine = self.engine.sync_engine
        self._call = call

    @property
    def sync_connection(self) -> Connection:  # type: ignore[override]
        self._call.require_active()
        return self._call.shared.sync_connection

    async def get_raw_connection(self) -> Any:
        return _RawHandle(await super().get_raw_connection(), self._call)


class _RawHandle:
    """Stands for the pooled connection, or for the asyncpg connection under it."""

    def __init__(self, target: Any, call: CallSession) -> None:
        self._target = target
        self._call = call

    def __getattr__(self, name: str) -> Any:
        self._call.require_active()
        value = getattr(self._target, name)
        if name == "driver_connection":
            return _RawHandle(value, self._call)
        return partial(self._run_statement, value) if iscoroutinefunction(value) else value

    async def _run_statement(self, method: Callable[..., Awaitable[Any]], /, *arguments: Any, **options: Any) -> Any:
        self._call.require_active()
        self._call.raw_statement_count += 1
        try:
            return await method(*arguments, **options)
        finally:
            self._call.raw_statement_count -= 1


def _read_sessionmaker(
    sessionmaker: async_sessionmaker[Any] | None,
) -> tuple[type[AsyncSession], dict[str, Any], Engine | None]:
    """Return the session class, its arguments and the application's engine. `configure()` can change them."""
    if sessionmaker is None:
        return _BoundAsyncSession, {"sync_session_class": _BoundSession, **_OWN_OPTIONS}, None
    options = dict(sessionmaker.kw)
    sync_class = options.pop("sync_session_class", None) or sessionmaker.class_.sync_session_class
    if isinstance(sync_class, orm.sessionmaker):
        info = sync_class.kw.get("info", {}) | options.get("info", {})
        options, sync_class = sync_class.kw | options | {"info": info}, sync_class.class_
    bind = options.pop("bind", None)
    async_class: type = sessionmaker.class_
    options |= {"sync_session_class": _derive_class(_BoundSession, sync_class), **_OWN_OPTIONS}
    return _derive_class(_BoundAsyncSession, async_class), options, None if bind is None else bind.sync_engine


@cache
def _derive_class(bound_class: type, application_class: type) -> Any:
    """Return a subclass of both. It inherits the event listeners of `application_class`."""
    return type(application_class.__name__, (bound_class, application_class), {})
