"""Where the records of a transaction come from, and what that changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from aiokafka import TopicPartition

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.delivery import Record
from counterfoil.consumers.listener import Listener
from counterfoil.consumers.pipeline.classify import classify_parked_rows, classify_records
from counterfoil.consumers.pipeline.decode import RecordDecoder
from counterfoil.consumers.pipeline.persist import load_parked_snapshot, load_record_snapshot
from counterfoil.consumers.pipeline.types import Classified, Decoded, InboxEntry, InboxSnapshot, OutcomeCounts, WriteSet
from counterfoil.consumers.store.consumers import ConsumerState
from counterfoil.consumers.store.positions import Cursor, Position, PositionUpdate
from counterfoil.runtime import Driver
from counterfoil.runtime.parked import Parked

MAX_WINDOW = 4000
# After a crash, the message that caused it is within the first few transactions of its partition.
CRASH_TRACKED_TRANSACTIONS = 10

type Positions = Mapping[TopicPartition, Position]


@dataclass(slots=True, kw_only=True)
class Source:
    """`Processor.process_window` takes records from the front, one transaction at a time, until it is `done`."""

    stops_on_pause: ClassVar[bool] = True
    counts_deliveries: ClassVar[bool] = False

    records: list[Record] = field(default_factory=list)
    """Not yet decoded. Decoding a window at a time keeps memory low, and overlaps with other transactions."""
    cursors: dict[TopicPartition, Cursor] = field(default_factory=dict)
    """Each is moved as transactions commit."""
    ends: dict[TopicPartition, int] = field(default_factory=dict)
    """Each cursor's offset at the end. Compaction and transaction markers can put that past the last record."""
    resend_receipts: bool = False
    counts: OutcomeCounts = field(default_factory=OutcomeCounts)
    window_limit: int = MAX_WINDOW
    single_call_listeners: set[Listener] = field(default_factory=set)
    _decoder: RecordDecoder | None = None
    _decoded: list[Decoded] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return not (self.records or self._decoded or self.ends)

    @property
    def tracks_crashes(self) -> bool:
        """Whether the next transaction leaves a marker if the process dies in it."""
        return False

    def peek_messages(self, decoder: RecordDecoder) -> list[Decoded]:
        """Return the next `window_limit` records, as `decoder` reads them."""
        if decoder is not self._decoder:
            self.records[:0] = [message.record for message in self._decoded]
            self._decoder, self._decoded = decoder, []
        if (missing_count := self.window_limit - len(self._decoded)) > 0:
            self._decoded += decoder.decode_records(self.records[:missing_count])
            del self.records[:missing_count]
        return self._decoded[: self.window_limit]

    def restart_crash_tracking(self) -> None:
        for cursor in self.cursors.values():
            cursor.transaction_count = 0

    def list_partitions(self, window: Sequence[Decoded]) -> list[TopicPartition]:
        """Return the partitions that the transaction of `window` must lock."""
        return list(self.cursors)

    def get_handled_offset(self, position: Position) -> int:
        """Return the offset below which a record that the inbox lacks is not new."""
        return position.pruned_below

    async def load_snapshot(
        self, driver: Driver, consumer: Consumer, state: ConsumerState, window: Sequence[Decoded]
    ) -> InboxSnapshot:
        return await load_record_snapshot(driver, consumer, state, window)

    def classify_messages(
        self, window: Sequence[Decoded], snapshot: InboxSnapshot, state: ConsumerState, positions: Positions
    ) -> list[Classified]:
        offsets = {partition: self.get_handled_offset(positions[partition]) for partition in self.cursors}
        handled_below = {key: offset for key, offset in offsets.items() if self.cursors[key].offset < offset}
        return classify_records(window, snapshot, state.pruned_until, handled_below)

    def list_position_updates(self, write_set: WriteSet, positions: Positions) -> list[PositionUpdate]:
        updates = dict(write_set.position_updates)
        for partition, end in self.ends.items() if self._is_exhausted_by(write_set) else ():
            updates.setdefault(partition, PositionUpdate(partition.topic, partition.partition, end)).next_offset = end
        return list(updates.values())

    def advance(self, write_set: WriteSet, updates: Sequence[PositionUpdate]) -> None:
        """Move past what a transaction has committed."""
        if self._is_exhausted_by(write_set):
            self.ends = {}
        del self._decoded[: write_set.processed_count]
        for update in updates:
            if (cursor := self.cursors.get(TopicPartition(update.topic, update.partition))) is not None:
                # A crash is never more than one window ahead, so a large transaction counts as several.
                cursor.transaction_count += (
                    1 + (update.next_offset - cursor.offset) * CRASH_TRACKED_TRANSACTIONS // MAX_WINDOW
                )
                cursor.offset = update.next_offset
        self.counts.add(write_set.counts)
        self.window_limit = min(self.window_limit * 2, MAX_WINDOW)

    def _is_exhausted_by(self, write_set: WriteSet) -> bool:
        return write_set.processed_count == len(self._decoded) and not self.records


@dataclass(slots=True, kw_only=True)
class LiveSource(Source):
    """Records of one poll of the consumer's group."""

    counts_deliveries: ClassVar[bool] = True

    resend_receipts: bool = True

    @property
    def tracks_crashes(self) -> bool:
        return any(cursor.transaction_count < CRASH_TRACKED_TRANSACTIONS for cursor in self.cursors.values())

    def get_handled_offset(self, position: Position) -> int:
        # After a change of decoder, a record that is read again has an identity that the inbox does not know.
        return max(position.high_offset, position.pruned_below)


@dataclass(slots=True, kw_only=True)
class ReplaySource(Source):
    """Records that a replay or a rebuild reads beside the group."""

    stops_on_pause: ClassVar[bool] = False

    dry_run_entries: dict[str, InboxEntry] | None = None
    """Makes it a dry run, and holds the entries that the run would have inserted."""


@dataclass(slots=True, kw_only=True)
class RetrySource(Source):
    """Parked rows that are due. It has no cursors."""

    @property
    def tracks_crashes(self) -> bool:
        return True

    def list_partitions(self, window: Sequence[Decoded]) -> list[TopicPartition]:
        return list({TopicPartition(message.record.topic, message.record.partition) for message in window})

    async def load_snapshot(
        self, driver: Driver, consumer: Consumer, state: ConsumerState, window: Sequence[Decoded]
    ) -> InboxSnapshot:
        return await load_parked_snapshot(driver, state, window)

    def classify_messages(
        self, window: Sequence[Decoded], snapshot: InboxSnapshot, state: ConsumerState, positions: Positions
    ) -> list[Classified]:
        return classify_parked_rows(window, snapshot, state.pruned_until)

    def advance(self, write_set: WriteSet, updates: Sequence[PositionUpdate]) -> None:
        """Also drop the rows behind one that is still parked, which no transaction could take."""
        deleted_ids = set(write_set.deleted_row_ids)
        processed = (message.record for message in self._decoded[: write_set.processed_count])
        blocked_keys = {row.lane for row in processed if isinstance(row, Parked) and row.id not in deleted_ids}
        super().advance(write_set, updates)

        def is_blocked(row: Record) -> bool:
            return isinstance(row, Parked) and row.lane in blocked_keys

        self._decoded = [message for message in self._decoded if not is_blocked(message.record)]
        self.records = [row for row in self.records if not is_blocked(row)]

    def list_position_updates(self, write_set: WriteSet, positions: Positions) -> list[PositionUpdate]:
        # Under REPEATABLE READ, only a write to a locked row makes a waiting transaction start again.
        return [PositionUpdate(topic, number, 0) for topic, number in positions]
