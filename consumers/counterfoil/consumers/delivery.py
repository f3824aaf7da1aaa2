"""A record's context, as a listener may ask for it."""

from datetime import UTC, datetime, timedelta
from typing import Protocol

import msgspec

from counterfoil.contracts.envelope import Headers

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Record(Protocol):
    """What Kafka's records and parked rows have in common."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class Delivery(msgspec.Struct, frozen=True, gc=False):
    tenant: str
    type: str
    operation: str
    id: str
    """A UUID's 32 hex digits, derived from the consumer and the identity: the same on every delivery."""
    record: Record
    attempt: int = 1

    def header(self, name: str) -> str | None:
        """A header as text. `record.headers` has the bytes."""
        for key, value in self.record.headers:
            if key == name and value is not None:
                return value.decode(errors="replace")
        return None

    @property
    def in_reply_to(self) -> str | None:
        """The operation key of the request that this message answers."""
        return self.header("ce_inreplyto")

    @property
    def time(self) -> datetime:
        """When the sender made the message or, failing that, when Kafka got it."""
        return self.find_sent_at() or _EPOCH

    def find_sent_at(self) -> datetime | None:
        """Return `time`, or None if the record has neither a `ce_time` nor a timestamp."""
        try:
            return msgspec.convert(self.header("ce_time"), datetime).astimezone(UTC)
        except ValueError, OverflowError:
            timestamp_ms = self.record.timestamp
            return _EPOCH + timedelta(milliseconds=min(timestamp_ms, 2**47)) if timestamp_ms >= 0 else None
