"""The values that the stages pass to each other. No stage mutates its input."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from datetime import datetime

import msgspec

from counterfoil.consumers.delivery import Delivery, Record
from counterfoil.consumers.errors import Refused
from counterfoil.consumers.listener import Route
from counterfoil.consumers.store.positions import PositionUpdate
from counterfoil.contracts import Envelope
from counterfoil.runtime.logs import Subject
from counterfoil.runtime.parked import Parked, Setback, lane_of

UNREADABLE = "unreadable"
NO_LISTENER = "no_listener"
TOO_OLD = "older_than_retention"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a message is parked."""

    cause: str
    """One word to group by: an exception's class, `timeout`, `unreadable`."""
    detail: str
    retriable: bool = True


@dataclass(slots=True)
class OutcomeCounts:
    """The number of messages with each outcome."""

    applied: int = 0
    duplicate: int = 0
    refused: int = 0
    conflicting: int = 0
    parked: int = 0
    skipped: int = 0
    """Of a type that the consumer ignores."""
    expired: int = 0
    """Read before, and not in the inbox: its identity was pruned, or the decoder now gives another."""

    def add(self, other: OutcomeCounts) -> None:
        for count in fields(self):
            setattr(self, count.name, getattr(self, count.name) + getattr(other, count.name))


# Stage 1: decode


class DecodedMessage(Delivery, frozen=True, gc=False):
    """A record with an identity. Listeners receive it as their `Delivery`."""

    fingerprint: bytes = b""
    route: Route | None = None
    data: bytes | None = None
    """The JSON that the decoder found in the record."""
    decoded_headers: Mapping[str, bytes | None] | None = None
    failure: Failure | None = None
    """Why no listener of this process can be given it."""

    def header(self, name: str) -> str | None:
        value = self.decoded_headers.get(name) if self.decoded_headers else None
        return Delivery.header(self, name) if value is None else value.decode(errors="replace")

    @property
    def parked_row(self) -> Parked | None:
        return self.record if isinstance(self.record, Parked) else None

    def build_log_subject(self, consumer_name: str) -> Subject:
        return Subject(consumer_name, self.tenant, self.type, self.operation, self.header)

    def compute_ordering_key(self, id_scope: str) -> str:
        """Return the queue of its tenant and key, or a queue of its own where order does not matter.

        Topic and partition are no part of it, because a key has several topics and can move between partitions.
        Migration 0007 computes the same hash.
        """
        record = self.record
        if isinstance(record, Parked):
            return record.lane
        if record.key is None or (self.route is not None and not self.route.listener.policy.ordered):
            return self.id
        return lane_of(f"{id_scope}\n{self.tenant}", record.key)


class UndecodableRecord(DecodedMessage, frozen=True, gc=False):
    """A record in which the decoder found no identity. It has a placeholder, derived from its coordinates."""


class ReidentifiedRecord(DecodedMessage, frozen=True, gc=False):
    """A dead letter that was parked under a placeholder, and in which the decoder now finds this identity."""


class IgnoredRecord(msgspec.Struct, frozen=True, gc=False):
    """A record of a type that the consumer declares as ignored."""

    record: Record
    type: str


type Decoded = DecodedMessage | IgnoredRecord


# Stage 3: load


class InboxEntry(msgspec.Struct, gc=False):
    fingerprint: bytes
    outcome: str
    packed_receipts: bytes | None


@dataclass(frozen=True, slots=True, kw_only=True)
class InboxSnapshot:
    """What the database holds about the messages of one window. Ids are inbox ids."""

    entries: Mapping[str, InboxEntry] = frozendict()
    rejected_payloads: Set[tuple[str, bytes]] = frozenset()
    """The id and the last 16 bytes of the fingerprint of each payload that must stay a conflict."""
    dismissed_ids: Set[str] = frozenset()
    """Messages whose record was dismissed under a placeholder."""
    pruned_sent_at: Mapping[str, datetime] = frozendict()
    """The time of each pruned message that is dated after `ConsumerState.pruned_until`."""
    published_replies: Mapping[str, Sequence[Envelope]] = frozendict()
    """Replies that are in Kafka although the database has lost their outcome."""
    blocked_keys: Set[str] = frozenset()
    runnable_attempts: Mapping[int, int] = frozendict()
    """The attempts used by each parked row that may be retried now, by row id."""


# Stage 4: classify


class New(msgspec.Struct, gc=False):
    """An operation with no final outcome. With `failure` it is parked, and no listener is called."""

    message: DecodedMessage
    failure: Failure | None = None


class Duplicate(msgspec.Struct, gc=False):
    message: DecodedMessage


class Conflicting(msgspec.Struct, gc=False):
    message: DecodedMessage


class Restored(msgspec.Struct, gc=False):
    """An operation whose refusal is in Kafka, and was lost from the database."""

    message: DecodedMessage
    notices: Sequence[Envelope]


class Reidentified(msgspec.Struct, gc=False):
    """A dead letter that moves from its placeholder to its identity. Its next attempt calls the listener."""

    message: DecodedMessage
    failure: Failure | None


class Skipped(msgspec.Struct, gc=False):
    message: IgnoredRecord


class Expired(msgspec.Struct, gc=False):
    """A record that was handled before, and whose identity is not in the inbox."""

    message: DecodedMessage


class Stale(msgspec.Struct, gc=False):
    """A parked row that another process, or an operator, changed before this transaction had its locks."""

    message: Decoded


type Classified = New | Duplicate | Conflicting | Restored | Reidentified | Skipped | Expired | Stale


# Stage 5: dispatch


class RefusalDetails(msgspec.Struct, frozen=True, gc=False):
    """The code and reason of a refusal, as PostgreSQL can store them. `reason` can quote the payload."""

    code: str
    reason: str


class Completed(msgspec.Struct, gc=False):
    """A final outcome, `applied` or `refused`. Its replies are in the outbox already."""

    outcome: str
    replies: Sequence[Envelope] = ()
    refusal: RefusalDetails | None = None


class Failed(msgspec.Struct, gc=False):
    failure: Failure


class Blocked(msgspec.Struct, gc=False):
    """A message that waits behind a parked one. `cause` is set if it is known to fail as well."""

    cause: str | None


@dataclass(frozen=True, slots=True)
class DispatchResult:
    results: Mapping[str, Completed | Failed | Blocked]
    first_unprocessed: DecodedMessage | None
    """The message at which the transaction ends, if it could not take them all."""
    called: Sequence[DecodedMessage]
    """The messages whose listener's writes are in the transaction."""


class TransactionAbortedError(Exception):
    """A listener call took the whole transaction with it.

    `result` is the outcome of `suspects` if the call itself caused that. With `is_transient`, it may have had
    another cause, and `result` applies only once the same message has aborted several transactions.
    """

    def __init__(
        self, suspects: Sequence[DecodedMessage], result: Failure | Refused, *, is_transient: bool = False
    ) -> None:
        super().__init__("a listener's transaction was aborted")
        self.suspects = suspects
        self.result = result
        self.is_transient = is_transient


# Stage 6: build the write set


@dataclass(slots=True)
class WriteSet:
    """All that one transaction writes besides the listeners' own writes and replies."""

    processed_count: int = 0
    """How many records from the start of the window it covers."""
    counts: OutcomeCounts = field(default_factory=OutcomeCounts)
    new_entries: list[tuple[DecodedMessage, InboxEntry]] = field(default_factory=list)
    finalized_entries: dict[str, InboxEntry] = field(default_factory=dict)
    """Of operations that were parked until now, by id."""
    deleted_entry_ids: list[str] = field(default_factory=list)
    duplicates: list[DecodedMessage] = field(default_factory=list)
    duplicate_counts: Counter[str] = field(default_factory=Counter)
    conflicts: list[DecodedMessage] = field(default_factory=list)
    envelopes: list[Envelope] = field(default_factory=list)
    parked_messages: list[tuple[DecodedMessage, Setback | None]] = field(default_factory=list)
    """Each with its failed attempt, or None if it only waits."""
    inserted_rows: list[Parked] = field(default_factory=list)
    reidentified_rows: list[Parked] = field(default_factory=list)
    deleted_row_ids: list[int] = field(default_factory=list)
    failed_attempts: dict[str, Setback] = field(default_factory=dict)
    """By ordering key."""
    refusals: list[tuple[DecodedMessage, Completed]] = field(default_factory=list)
    position_updates: dict[tuple[str, int], PositionUpdate] = field(default_factory=dict)
