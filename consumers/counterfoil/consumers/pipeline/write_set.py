"""Stage 6: turns the results of a window into the rows that record them. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.listener import Policy
from counterfoil.consumers.pipeline.dispatch import find_readable_payload
from counterfoil.consumers.pipeline.replies import build_conflict, find_refusal_details
from counterfoil.consumers.pipeline.types import (
    NO_LISTENER,
    Blocked,
    Classified,
    Completed,
    Conflicting,
    DecodedMessage,
    DispatchResult,
    Duplicate,
    Expired,
    Failed,
    Failure,
    InboxEntry,
    New,
    Reidentified,
    Restored,
    Skipped,
    WriteSet,
)
from counterfoil.consumers.store.inbox import pack_receipts, unpack_receipts
from counterfoil.consumers.store.positions import PositionUpdate
from counterfoil.runtime.backoff import backoff_s
from counterfoil.runtime.parked import Parked, Setback


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteRules:
    """What differs between consumers, and between live delivery, retry and replay."""

    consumer: Consumer
    id_scope: str
    time: str
    counts_deliveries: bool
    resends_replies: bool


def build_write_set(
    classified: Sequence[Classified], dispatched: DispatchResult, entries: Mapping[str, InboxEntry], rules: WriteRules
) -> WriteSet:
    """Cover `classified` up to `dispatched.first_unprocessed`. `entries` is what the inbox held before."""
    return _WriteSetBuilder(entries, rules).build(classified, dispatched)


class _WriteSetBuilder:
    def __init__(self, entries: Mapping[str, InboxEntry], rules: WriteRules) -> None:
        self._entries = dict(entries)
        self._rules = rules
        self._consumer = rules.consumer
        self._write_set = WriteSet()

    def build(self, classified: Sequence[Classified], dispatched: DispatchResult) -> WriteSet:
        write_set, results = self._write_set, dispatched.results
        updates = write_set.position_updates
        for item in classified:
            if item.message is dispatched.first_unprocessed:
                break
            write_set.processed_count += 1
            record = item.message.record
            if (update := updates.get((record.topic, record.partition))) is None:
                update = updates[record.topic, record.partition] = PositionUpdate(record.topic, record.partition, 0)
            update.next_offset = record.offset + 1
            if type(item) is New:
                result = results[item.message.id]
                if type(result) is Completed:
                    self._add_outcome(item.message, result)
                else:
                    assert not isinstance(result, Completed)
                    self._park_message(item.message, result)
            else:
                self._add_settled(item, update)
        return write_set

    def _add_settled(self, item: Classified, update: PositionUpdate) -> None:
        """Add a record that needed no listener call."""
        write_set, counts_deliveries = self._write_set, self._rules.counts_deliveries
        match item:
            case Duplicate(message):
                update.duplicate_count += counts_deliveries
                self._add_duplicate(message)
            case Conflicting(message):
                self._add_conflict(message)
            case Restored(message, notices):
                self._add_outcome(message, Completed("refused", notices, find_refusal_details(notices)))
            case Reidentified(message, failure):
                self._reidentify_row(message, failure)
            case Skipped():
                write_set.counts.skipped += 1
                update.skipped_count += counts_deliveries
            case Expired():
                write_set.counts.expired += 1
        row = item.message.record
        if isinstance(row, Parked) and isinstance(item, Duplicate | Conflicting | Reidentified | Skipped):
            assert row.inbox_id is not None
            write_set.deleted_entry_ids.append(row.inbox_id)
            if not isinstance(item, Reidentified):
                write_set.deleted_row_ids.append(row.id)

    def _add_outcome(self, message: DecodedMessage, result: Completed) -> None:
        write_set = self._write_set
        entry = self._entries[message.id] = InboxEntry(
            message.fingerprint, result.outcome, pack_receipts(result.replies)
        )
        if result.outcome == "applied":
            write_set.counts.applied += 1
        else:
            write_set.counts.refused += 1
            write_set.refusals.append((message, result))
        if isinstance(message.record, Parked):
            write_set.finalized_entries[message.id] = entry
            write_set.deleted_row_ids.append(message.record.id)
        else:
            write_set.new_entries.append((message, entry))

    def _add_duplicate(self, message: DecodedMessage) -> None:
        write_set = self._write_set
        write_set.counts.duplicate += 1
        write_set.duplicates.append(message)
        # A record that was dismissed under a placeholder has no entry of its own.
        if (entry := self._entries.get(message.id)) is None:
            return
        if self._rules.counts_deliveries:
            write_set.duplicate_counts[message.id] += 1
        # Format version 1 saved a refusal notice for every consumer, also for one that does not answer.
        publishes_refusals = message.route is not None and self._consumer.get_refusal_topic(message.route)
        if self._rules.resends_replies and (entry.outcome == "applied" or publishes_refusals):
            write_set.envelopes += unpack_receipts(entry.packed_receipts)

    def _add_conflict(self, message: DecodedMessage) -> None:
        write_set, rules = self._write_set, self._rules
        write_set.counts.conflicting += 1
        write_set.conflicts.append(message)
        if rules.resends_replies and (topic := self._get_reply_topic(message)):
            payload = find_readable_payload(message)
            write_set.envelopes += build_conflict(
                rules.id_scope, message, topic, message.fingerprint, payload, rules.time
            )

    def _park_message(self, message: DecodedMessage, result: Failed | Blocked) -> None:
        write_set = self._write_set
        ordering_key = message.compute_ordering_key(self._rules.id_scope)
        attempt, cause = None, result.cause if isinstance(result, Blocked) else result.failure.cause
        if isinstance(result, Failed):
            attempt = write_set.failed_attempts[ordering_key] = _build_failed_attempt(message, result.failure)
        write_set.counts.parked += 1
        write_set.parked_messages.append((message, attempt))
        if message.parked_row is None:
            self._claim_identity(message)
            record = message.record
            row = Parked(
                lane=ordering_key,
                topic=record.topic,
                partition=record.partition,
                offset=record.offset,
                timestamp=record.timestamp,
                key=record.key,
                value=record.value,
                headers=record.headers,
            )
            write_set.inserted_rows.append(self._identify_row(row, message, cause))

    def _reidentify_row(self, message: DecodedMessage, failure: Failure | None) -> None:
        assert message.parked_row is not None
        write_set = self._write_set
        write_set.counts.parked += 1
        write_set.parked_messages.append((message, None))
        self._claim_identity(message)
        cause = None if failure is None else failure.cause
        write_set.reidentified_rows.append(self._identify_row(message.parked_row, message, cause))

    def _claim_identity(self, message: DecodedMessage) -> None:
        entry = self._entries[message.id] = InboxEntry(message.fingerprint, "parked", None)
        self._write_set.new_entries.append((message, entry))

    def _identify_row(self, row: Parked, message: DecodedMessage, cause: str | None) -> Parked:
        return replace(
            row,
            inbox_id=message.id,
            tenant=message.tenant,
            type=message.type,
            operation=message.operation,
            replies=self._get_reply_topic(message),
            cause=cause,
        )

    def _get_reply_topic(self, message: DecodedMessage) -> str | None:
        return None if message.route is None else self._consumer.replies(message.route)


def _build_failed_attempt(message: DecodedMessage, failure: Failure) -> Setback:
    if failure.cause == NO_LISTENER:
        # This uses no attempt. 0 marks a message that never had a listener, which a later `ignores=` may skip.
        row = message.parked_row
        attempt_count = 0 if row is None else row.attempts if row.cause == NO_LISTENER else max(row.attempts, 1)
        return Setback(failure.cause, failure.detail, attempt_count, None)
    policy = Policy() if message.route is None else message.route.listener.policy
    is_retried = failure.retriable and message.attempt < policy.attempts
    retry_in_s = backoff_s(message.attempt, policy.first_retry_s, policy.longest_retry_s) if is_retried else None
    return Setback(failure.cause, failure.detail, message.attempt, retry_in_s)
