"""Runs the stages for one window of records, in one transaction. Live delivery, retry and replay all come here.

The inbox look-up only saves work: if two transactions race for an identity, the inbox's key fails one of them whole.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from time import monotonic

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.errors import Refused
from counterfoil.consumers.pipeline.crashes import CrashTracker, TrackedWindow
from counterfoil.consumers.pipeline.decode import RecordDecoder
from counterfoil.consumers.pipeline.dispatch import MessageDispatcher
from counterfoil.consumers.pipeline.failures import build_failure
from counterfoil.consumers.pipeline.invoker import ListenerInvoker
from counterfoil.consumers.pipeline.persist import apply_write_set
from counterfoil.consumers.pipeline.recovery import ReplyRecovery
from counterfoil.consumers.pipeline.savepoints import CallSavepoints, ReplyOrderError
from counterfoil.consumers.pipeline.session import SharedConnection
from counterfoil.consumers.pipeline.sizer import TransactionSizer
from counterfoil.consumers.pipeline.sources import Positions, ReplaySource, Source
from counterfoil.consumers.pipeline.telemetry import report_abort, report_outcomes
from counterfoil.consumers.pipeline.types import (
    Classified,
    Decoded,
    DispatchResult,
    Failure,
    IgnoredRecord,
    InboxSnapshot,
    New,
    TransactionAbortedError,
    WriteSet,
)
from counterfoil.consumers.pipeline.write_set import WriteRules, build_write_set
from counterfoil.consumers.store import consumers, inbox, listeners, positions
from counterfoil.consumers.store.consumers import ConsumerState
from counterfoil.consumers.store.positions import ConsumerPausedError, StalePositionError
from counterfoil.contracts.envelope import event_time
from counterfoil.runtime import Driver, Settings, fault_point, is_contention, is_unreachable, parked
from counterfoil.runtime.database import causes, open_session_transaction
from counterfoil.runtime.metrics import Metrics

_GRACE_S = 5


class _IdScopeChangedError(Exception):
    """The window was decoded before the consumer's id scope was known."""


class _RecoveryRequiredError(Exception):
    """The database may have lost outcomes whose replies are in Kafka."""


class Processor:
    """Without `uses_kafka`, it does not look for published replies after a restore."""

    def __init__(
        self,
        consumer: Consumer,
        engine: AsyncEngine,
        settings: Settings,
        metrics: Metrics | None = None,
        *,
        uses_kafka: bool = True,
    ) -> None:
        consumer.check()
        self.consumer = consumer
        self.engine = engine
        self.settings = settings
        self.call_limit_s = _GRACE_S + max(route.listener.policy.deadline_s for route in consumer.routes.values())
        self.recovery = ReplyRecovery(consumer, engine, settings) if uses_kafka and consumer.reply_topics else None
        self._metrics = metrics
        self._group_id = settings.group_prefix + consumer.name
        self._decoder = RecordDecoder(consumer, settings.topic_prefix, consumer.name)
        self._sizer = TransactionSizer()
        self._buffers_replies = True
        self._crashes = CrashTracker(engine, consumer.name)

    async def process_window(self, source: Source) -> None:
        """Commit some records from the front of `source`, or learn how to next time.

        Raises `StalePositionError` or `ConsumerPausedError` if the source must be discarded.
        After any other error it may be passed again.
        """
        decoder = self._decoder
        window = self._sizer.cut_window(source.peek_messages(decoder), source.single_call_listeners)
        try:
            if isinstance(source, ReplaySource) and source.dry_run_entries is not None:
                await self._preview_window(source, decoder, window)
            elif window and source.tracks_crashes:
                async with self._crashes.track_window(window, source.list_partitions(window)) as tracked:
                    if tracked.suspect_ids:
                        source.restart_crash_tracking()
                    await self._commit_window(source, decoder, tracked)
            else:
                await self._commit_window(source, decoder, TrackedWindow(window))
        except _IdScopeChangedError:
            pass
        except ReplyOrderError:
            self._buffers_replies = False
        except _RecoveryRequiredError:
            assert self.recovery is not None
            await self.recovery.recover_replies()
        except TransactionAbortedError as error:
            report_abort(self.consumer.name, error)
            await asyncio.sleep(self._sizer.record_abort(error))
        except StalePositionError:
            raise
        except Exception as error:
            # Not after every error: a statement can time out on the locks of the call that the history describes.
            if is_unreachable(error):
                self._sizer.reset_failure_history()
            elif is_retryable_conflict(error) and len(window) > 1:
                source.window_limit = len(window) // 2
                return
            raise

    async def _commit_window(self, source: Source, decoder: RecordDecoder, tracked: TrackedWindow) -> None:
        started_at, consumer = monotonic(), self.consumer
        async with open_session_transaction(self.engine, timeout_s=self.call_limit_s) as (connection, driver):
            state, locked = await self._lock_partitions(driver, source, decoder, tracked.messages)
            if state.needs_reply_recovery and self.recovery is not None:
                raise _RecoveryRequiredError
            window = await self._park_listened_types(driver, decoder, tracked.messages)
            snapshot = await source.load_snapshot(driver, consumer, state, window)
            classified = source.classify_messages(window, snapshot, state, locked)
            rules = self._build_rules(source, state)
            dispatched = await self._dispatch_messages(connection, driver, source, tracked, classified, snapshot, rules)
            write_set = build_write_set(classified, dispatched, snapshot.entries, rules)
            updates = source.list_position_updates(write_set, locked)
            try:
                await apply_write_set(driver, consumer, state.id_scope, state.now, write_set)
                await positions.advance_positions(driver, consumer.name, updates)
                await self._crashes.clear_marker(driver, tracked, write_set.processed_count)
                await _commit(connection, write_set)
            except Exception as error:
                # A call can leave something behind that fails only now, and the error does not say which call.
                if dispatched.called and not (is_unreachable(error) or is_retryable_conflict(error)):
                    raise TransactionAbortedError(dispatched.called, build_failure(error), is_transient=True) from error
                raise
        self._sizer.record_commit(window[: write_set.processed_count])
        source.advance(write_set, updates)
        report_outcomes(consumer, self._group_id, write_set)
        if self.recovery is not None:
            self.recovery.has_new_replies = True
        if self._metrics is not None:
            self._metrics.handled(consumer.name, asdict(write_set.counts), monotonic() - started_at)

    async def _preview_window(self, source: ReplaySource, decoder: RecordDecoder, window: list[Decoded]) -> None:
        """Count what `_commit_window` would do, with no listener call and no write."""
        assert source.dry_run_entries is not None
        async with open_session_transaction(self.engine, timeout_s=self.call_limit_s) as (_, driver):
            state, locked = await self._lock_partitions(driver, source, decoder, window)
            window = await self._park_listened_types(driver, decoder, window)
            snapshot = await source.load_snapshot(driver, self.consumer, state, window)
        ids = source.dry_run_entries.keys() & (item.id for item in window if not isinstance(item, IgnoredRecord))
        snapshot = replace(snapshot, entries={id: source.dry_run_entries[id] for id in ids} | dict(snapshot.entries))
        classified = source.classify_messages(window, snapshot, state, locked)
        rules = self._build_rules(source, state)
        dispatcher = MessageDispatcher(self.consumer, state.id_scope, snapshot, {}, set(), rules.time)
        write_set = build_write_set(
            classified, dispatcher.preview_messages(_select_new(classified)), snapshot.entries, rules
        )
        source.dry_run_entries.update((message.id, entry) for message, entry in write_set.new_entries)
        source.advance(write_set, source.list_position_updates(write_set, locked))

    async def _lock_partitions(
        self, driver: Driver, source: Source, decoder: RecordDecoder, window: Sequence[Decoded]
    ) -> tuple[ConsumerState, Positions]:
        """Stage 2. The locks order this transaction with rebalances, retries and an operator's commands."""
        name = self.consumer.name
        locked = await positions.read_positions(driver, name, source.list_partitions(window), lock=True)
        if not all(positions.is_cursor_valid(cursor, locked.get(key)) for key, cursor in source.cursors.items()):
            raise StalePositionError
        state = await consumers.read_consumer_state(driver, name)
        if state.paused and source.stops_on_pause:
            raise ConsumerPausedError
        if state.id_scope != decoder.id_scope:
            self._decoder = RecordDecoder(self.consumer, self.settings.topic_prefix, state.id_scope)
            raise _IdScopeChangedError
        return state, locked

    async def _park_listened_types(
        self, driver: Driver, decoder: RecordDecoder, window: list[Decoded]
    ) -> list[Decoded]:
        """Return `window` with no record ignored for which another process has a listener, as in a rolling deploy."""
        ignored_types = {item.type for item in window if isinstance(item, IgnoredRecord)}
        if ignored_types and (types := await listeners.find_listened_types(driver, self.consumer, ignored_types)):
            return decoder.decode_records([item.record for item in window], types)
        return window

    def _build_rules(self, source: Source, state: ConsumerState) -> WriteRules:
        return WriteRules(
            consumer=self.consumer,
            id_scope=state.id_scope,
            time=event_time(datetime.now(UTC)),
            counts_deliveries=source.counts_deliveries,
            resends_replies=source.resend_receipts,
        )

    async def _dispatch_messages(
        self,
        connection: AsyncConnection,
        driver: Driver,
        source: Source,
        tracked: TrackedWindow,
        classified: Sequence[Classified],
        snapshot: InboxSnapshot,
        rules: WriteRules,
    ) -> DispatchResult:
        if not (new := _select_new(classified)):
            return DispatchResult({}, None, ())
        known_results: dict[str, Failure | Refused] = {**self._sizer.get_known_results(new), **tracked.known_results}
        savepoints = CallSavepoints(driver, self.call_limit_s, buffers_replies=self._buffers_replies)
        await savepoints.inspect_database(len(new))
        shared = SharedConnection(connection, driver)
        invoker = ListenerInvoker(self.consumer, rules.id_scope, shared, savepoints, rules.time, self._group_id)
        dispatcher = MessageDispatcher(
            self.consumer, rules.id_scope, snapshot, known_results, source.single_call_listeners, rules.time
        )
        return await dispatcher.dispatch_messages(new, invoker)


def is_retryable_conflict(error: Exception) -> bool:
    """Return whether a concurrent transaction caused `error`, so that the same work can succeed next time."""
    constraints = (inbox.IDENTITY_CONSTRAINT, parked.HEAD_CONSTRAINT)
    return is_contention(error) or any(
        getattr(cause, "constraint_name", None) in constraints for cause in causes(error)
    )


def _select_new(classified: Sequence[Classified]) -> list[New]:
    return [item for item in classified if type(item) is New]


async def _commit(connection: AsyncConnection, write_set: WriteSet) -> None:
    if write_set.processed_count:
        fault_point("consumer.before_commit")
    await connection.commit()
    if write_set.processed_count:
        fault_point("consumer.after_commit")
