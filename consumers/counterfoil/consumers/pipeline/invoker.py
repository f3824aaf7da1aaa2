"""Stage 5: runs one listener call in a savepoint, so that it cannot tell that it shares a transaction."""

import asyncio
from collections.abc import Sequence
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.delivery import Delivery
from counterfoil.consumers.errors import ListenerError, Refused
from counterfoil.consumers.listener import Listener
from counterfoil.consumers.pipeline.failures import classify_error, is_transient
from counterfoil.consumers.pipeline.replies import build_receipts
from counterfoil.consumers.pipeline.savepoints import CallSavepoints
from counterfoil.consumers.pipeline.session import CURRENT_CALL, TRANSACTION_ENDED, CallSession, SharedConnection
from counterfoil.consumers.pipeline.telemetry import Answers, trace_call
from counterfoil.consumers.pipeline.types import DecodedMessage, Failure, TransactionAbortedError
from counterfoil.consumers.pipeline.watchdog import LoopBlockedError, get_interruption_count, interrupt_if_blocked
from counterfoil.contracts import Envelope, Message
from counterfoil.outbox.joining import LISTENER_CONTEXT, ListenerContext
from counterfoil.runtime import connect, tracing
from counterfoil.runtime.database import causes
from counterfoil.runtime.logs import SUBJECT, Subject
from counterfoil.runtime.supervisor import being_cancelled

# A timeout that is noticed this much too late means that the whole process was suspended.
SUSPENSION_S = 3
_CANCELLATION_TIMEOUT_S = 1

_CONNECTION_LOST = Failure("connection_lost", "the database connection ended each time the listener ran")
_STILL_BUSY = "the listener returned while a statement or a nested transaction of its session was still in progress"

# The event loop holds only weak references to tasks.
_cancelled_calls: set[asyncio.Task[Any]] = set()


class ListenerTimeoutError(Exception):
    def __init__(self, listener: Listener, *, was_suspended: bool = False) -> None:
        super().__init__(f"listener {listener.name} took over {listener.policy.deadline_s:g} s")
        self.was_suspended = was_suspended


class SingleCallRequiredError(Exception):
    """A list listener enqueued a message without a key, which can be derived only from a single request."""


class ListenerInvoker:
    """Runs `begin_call`, `call_listener`, then `keep_call` or `undo_call`, and at the end `finish_calls`."""

    def __init__(
        self,
        consumer: Consumer,
        id_scope: str,
        shared: SharedConnection,
        savepoints: CallSavepoints,
        time: str,
        group_id: str,
    ) -> None:
        self._consumer = consumer
        self._id_scope = id_scope
        self._shared = shared
        self._savepoints = savepoints
        self._time = time
        self._group_id = group_id
        self._is_traced = tracing.is_on()

    @property
    def is_full(self) -> bool:
        return self._savepoints.is_full

    async def begin_call(self, group: Sequence[DecodedMessage]) -> None:
        await self._savepoints.open(self._build_context(group).build_sql())

    async def keep_call(self, next_group: Sequence[DecodedMessage] | None) -> None:
        """Keep the call's writes. `next_group` is a forecast, which saves a round trip if it is right."""
        await self._savepoints.release(self._build_context(next_group).build_sql() if next_group else None)

    async def undo_call(self) -> None:
        await self._savepoints.roll_back()

    async def write_replies(self, replies: Sequence[Envelope]) -> None:
        await self._savepoints.write_replies(replies)

    async def finish_calls(self) -> None:
        await self._savepoints.finish()

    async def call_listener(
        self, listener: Listener, group: Sequence[DecodedMessage], models: list[Message]
    ) -> Answers:
        """Return one answer for each message. Pass what this or `keep_call` raises to `handle_listener_error`."""
        call = self._call_with_timeout(listener, group, models)
        return await (trace_call(self._group_id, group, call) if self._is_traced else call)

    async def handle_listener_error(
        self, listener: Listener, group: Sequence[DecodedMessage], error: BaseException
    ) -> Failure | Refused:
        """Undo the call that raised `error`, and return its result.

        Raises `TransactionAbortedError` if it cannot be undone, or if the message may not be the cause.
        """
        if being_cancelled():
            raise error
        if isinstance(error, ListenerTimeoutError):
            is_external = error.was_suspended or await _is_unresponsive(self._shared.connection.engine)
            raise TransactionAbortedError(group, Failure("timeout", str(error)), is_transient=is_external)
        if isinstance(error, _BusySessionError):
            (cause,) = error.args
            raise TransactionAbortedError(
                group, classify_error(listener.policy, cause), is_transient=is_transient(cause)
            )
        if self._shared.driver.is_closed():
            raise TransactionAbortedError(group, _CONNECTION_LOST, is_transient=True) from error
        # Other signs of an outage count against the message while our own connection lives: it can cause them.
        result = classify_error(listener.policy, error.args[0] if isinstance(error, _ExitError) else error)
        if (transient := is_transient(error)) or not self._shared.is_intact:
            raise TransactionAbortedError(group, result, is_transient=transient) from error
        try:
            await self.undo_call()
        except Exception:
            # The call has left the connection in use, or has ended its savepoint.
            self._shared.driver.terminate()
            raise TransactionAbortedError(group, result, is_transient=True) from error
        return result

    def _build_context(self, group: Sequence[DecodedMessage]) -> ListenerContext:
        first = group[0]
        has_one_tenant = len(group) == 1 or all(message.tenant == first.tenant for message in group)
        return ListenerContext(
            tenant=first.tenant if has_one_tenant else None,
            source=self._id_scope,
            may_emit=not self._consumer.projection,
            operation_id=first.id if len(group) == 1 else None,
        )

    async def _call_with_timeout(
        self, listener: Listener, group: Sequence[DecodedMessage], models: list[Message]
    ) -> Answers:
        shared, loop = self._shared, asyncio.get_running_loop()
        context = shared.info[LISTENER_CONTEXT] = self._build_context(group)
        call = CallSession(shared, self._consumer.sessionmaker)
        deadline, interruption_count = loop.time() + listener.policy.deadline_s, get_interruption_count()
        # In a task of its own, the call has its own context variables, and cannot outlast its timeout.
        task = asyncio.Task(self._run_listener(listener, call, context, group, models), loop=loop, eager_start=True)
        try:
            if not task.done():
                await asyncio.wait([task], timeout=deadline - loop.time())
            if not task.done():
                # An interruption means that another call blocked the event loop, which suspends this one too.
                was_suspended = loop.time() - deadline > SUSPENSION_S or get_interruption_count() != interruption_count
                raise ListenerTimeoutError(listener, was_suspended=was_suspended)
        except BaseException:
            await self._cancel_call(call, task)
            raise
        finally:
            shared.info.pop(LISTENER_CONTEXT, None)
        returned = task.result()
        if not shared.is_intact:
            raise ListenerError(TRANSACTION_ENDED)
        if len(group) > 1 and (context.has_underived_key or await self._savepoints.has_underived_key()):
            raise SingleCallRequiredError
        return self._build_answers(listener, group, returned)

    async def _run_listener(
        self,
        listener: Listener,
        call: CallSession,
        context: ListenerContext,
        group: Sequence[DecodedMessage],
        models: list[Message],
    ) -> Any:
        name, session = self._consumer.name, call.session
        CURRENT_CALL.set(call)
        SUBJECT.set(group[0].build_log_subject(name) if len(group) == 1 else Subject(name, context.tenant))
        values: dict[Any, Any] = {AsyncSession: session, Delivery: group[0], list[Delivery]: list(group)}
        values |= self._consumer.dependencies
        try:
            with interrupt_if_blocked(listener.policy.deadline_s):
                returned = await listener.function(
                    models if listener.takes_list else models[0],
                    **{parameter: values[annotation] for parameter, annotation in listener.needs.items()},
                )
                if not call.is_executing and not call.has_ended and session.in_transaction():
                    # Joined as rollback_only, this flushes and commits nothing.
                    await session.commit()
            if call.is_busy:
                raise ListenerError(_STILL_BUSY)
            return returned
        except BaseException as error:
            if call.has_ended or isinstance(error, KeyboardInterrupt):
                raise
            if any(isinstance(cause, LoopBlockedError) for cause in causes(error)):
                self._shared.driver.terminate()
                raise ListenerTimeoutError(listener) from None
            if call.is_busy:
                raise _BusySessionError(error) from None
            if not isinstance(error, Exception | asyncio.CancelledError):
                raise _ExitError(error) from error
            raise
        finally:
            call.end()

    async def _cancel_call(self, call: CallSession, task: asyncio.Task[Any]) -> None:
        # It may be in the middle of a statement, so the connection is in no known state.
        self._shared.driver.terminate()
        call.end()
        task.cancel()
        _cancelled_calls.add(task)
        task.add_done_callback(_forget_cancelled_call)
        await asyncio.wait([task], timeout=_CANCELLATION_TIMEOUT_S)

    def _build_answers(self, listener: Listener, group: Sequence[DecodedMessage], returned: Any) -> Answers:
        if not listener.takes_list or returned is None:
            returned = [returned] * len(group)
        elif not isinstance(returned, list | tuple) or len(returned) != len(group):
            raise ListenerError(f"listener {listener.name} must return None, or one outcome for each message")
        id_scope, time = self._id_scope, self._time
        answers = [
            outcome if isinstance(outcome, Refused) else build_receipts(id_scope, message, outcome, time)
            for message, outcome in zip(group, returned, strict=True)
        ]
        if self._consumer.projection and any(answer and not isinstance(answer, Refused) for answer in answers):
            raise ListenerError(f"{self._consumer.name} is a projection, so listener {listener.name} may not emit")
        return answers


class _BusySessionError(Exception):
    """Holds the error of a call whose session was still in use, so that its connection had to be closed."""


class _ExitError(Exception):
    """Holds a `BaseException`, such as `SystemExit`, which would stop the event loop if it left its task."""


def _forget_cancelled_call(task: asyncio.Task[Any]) -> None:
    _cancelled_calls.discard(task)
    if not task.cancelled():
        task.exception()


async def _is_unresponsive(engine: AsyncEngine) -> bool:
    try:
        async with asyncio.timeout(SUSPENSION_S), connect(engine) as driver:
            await driver.execute("SELECT")
    except Exception:
        return True
    return False
