"""The inbox: one row for each operation that a consumer has seen, with its outcome and receipts."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from operator import itemgetter

import msgspec

from counterfoil.consumers.pipeline.types import DecodedMessage, InboxEntry, RefusalDetails
from counterfoil.contracts import Envelope, event_time, headers_of
from counterfoil.runtime import Appender, Driver

IDENTITY_CONSTRAINT = "an_operation_takes_effect_once"
# An identity outlives its retention by this much, which covers a producer whose clock is as far ahead.
CLOCK_TOLERANCE = timedelta(seconds=1)
_TIME_HEADER_INDEX = [name for name, _ in headers_of(b"")].index("ce_time")
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Envelope]).decode

_FIND = "SELECT uuid_send(id), fingerprint, outcome, receipts FROM counterfoil.inbox WHERE id = ANY ($1::uuid[])"

# No ON CONFLICT: if another transaction got there first, this one must fail and take its effects along.
_CLAIMS = Appender(
    "counterfoil.inbox",
    id="uuid",
    topic="text",
    partition="integer",
    kafka_offset="bigint",
    consumer="text",
    tenant="text",
    type="text",
    operation="text",
    fingerprint="bytea",
    outcome="text",
    receipts="bytea",
)

# The fingerprint of a message that was parked before it had a listener did not know its incidental fields.
_FINALIZE = """
UPDATE counterfoil.inbox
SET outcome = final.outcome, receipts = final.receipts, handled_at = now(),
    fingerprint = CASE WHEN length(final.fingerprint) > 0 THEN final.fingerprint ELSE inbox.fingerprint END
FROM unnest($1::uuid[], $2::text[], $3::bytea[], $4::bytea[]) AS final (id, outcome, receipts, fingerprint)
WHERE inbox.id = final.id AND inbox.outcome = 'parked'
"""
# A statement of its own, so that the COPY of applied messages does not carry two null columns.
_SAVE_REFUSALS = """
UPDATE counterfoil.inbox SET refusal_code = refusal.code, refusal_reason = refusal.reason
FROM unnest($1::uuid[], $2::text[], $3::text[]) AS refusal (id, code, reason)
WHERE inbox.id = refusal.id AND inbox.outcome = 'refused'
"""
_DELETE_PARKED = "DELETE FROM counterfoil.inbox WHERE id = ANY ($1::uuid[]) AND outcome = 'parked'"

_SAVE_SENT_TIMES = """
INSERT INTO counterfoil.sent_times SELECT *, $1 FROM unnest($2::uuid[], $3::timestamptz[]) ORDER BY 1
ON CONFLICT (inbox_id) DO UPDATE SET sent_at = greatest(sent_times.sent_at, excluded.sent_at)
"""
_FIND_SENT_TIMES = "SELECT inbox_id, sent_at FROM counterfoil.sent_times WHERE inbox_id = ANY ($1::uuid[])"

_COUNT_DUPLICATES = """
INSERT INTO counterfoil.duplicates SELECT * FROM unnest($1::uuid[], $2::bigint[]) ORDER BY 1
ON CONFLICT (inbox_id) DO UPDATE SET count = duplicates.count + excluded.count
"""

_REPORT_CONFLICTS = """
WITH new AS (
    INSERT INTO counterfoil.conflicts
        (consumer, inbox_id, fingerprint, tenant, type, operation, topic, partition, kafka_offset, data)
    SELECT $2, * FROM unnest($3::uuid[], $4::bytea[], $5::text[], $6::text[], $7::text[], $8::text[], $9::int[],
                             $10::bigint[], $11::bytea[])
    ORDER BY 2, 3 ON CONFLICT DO NOTHING RETURNING topic, partition
)
UPDATE counterfoil.positions SET conflicts = conflicts + counted.count
FROM (SELECT topic, partition, count(*) FROM new GROUP BY topic, partition) counted
WHERE consumer = $1 AND positions.topic = counted.topic COLLATE "C" AND positions.partition = counted.partition
"""

_REJECTED = "SELECT inbox_id, fingerprint FROM counterfoil.conflicts WHERE inbox_id = ANY ($1::uuid[])"

_ALL_OF_A_CONSUMER = """
SELECT id, tenant, type, operation, outcome, receipts FROM counterfoil.inbox
WHERE consumer = (SELECT id_scope FROM counterfoil.consumers WHERE name = $1) ORDER BY id
"""


def pack_receipts(receipts: Sequence[Envelope]) -> bytes | None:
    return _pack(receipts) if receipts else None


def unpack_receipts(packed: bytes | None) -> list[Envelope]:
    return [] if packed is None else _unpack(packed)


async def find_entries(driver: Driver, ids: Sequence[str]) -> dict[str, InboxEntry]:
    rows = await driver.fetch(_FIND, ids) if ids else ()
    return {id.hex(): InboxEntry(fingerprint, outcome, receipts) for id, fingerprint, outcome, receipts in rows}


async def find_rejected_payloads(driver: Driver, ids: Sequence[str]) -> set[tuple[str, bytes]]:
    """Return the id and the last 16 bytes of the fingerprint of each payload that was a conflict."""
    return {(id.hex, fingerprint[-16:]) for id, fingerprint in await driver.fetch(_REJECTED, ids)}


async def insert_entries(driver: Driver, id_scope: str, entries: Sequence[tuple[DecodedMessage, InboxEntry]]) -> None:
    rows = [
        (
            message.id,
            message.record.topic,
            message.record.partition,
            message.record.offset,
            id_scope,
            message.tenant,
            message.type,
            message.operation,
            entry.fingerprint,
            entry.outcome,
            entry.packed_receipts,
        )
        for message, entry in entries
    ]
    # Sorted, so that two transactions cannot each wait for the other's row.
    rows.sort(key=itemgetter(0))
    await _CLAIMS.append(driver, rows)


async def finalize_entries(driver: Driver, entries: Mapping[str, InboxEntry]) -> None:
    """Give parked operations their final outcome, by id. An empty fingerprint keeps the stored one."""
    if entries:
        rows = [(id, entry.outcome, entry.packed_receipts, entry.fingerprint) for id, entry in entries.items()]
        await driver.execute(_FINALIZE, *zip(*rows, strict=True))


async def save_refusals(driver: Driver, refusals: Mapping[str, RefusalDetails]) -> None:
    """Add the code and reason to entries that this transaction has inserted or finalized as refused, by id."""
    if refusals:
        rows = [(id, refusal.code, refusal.reason) for id, refusal in refusals.items()]
        await driver.execute(_SAVE_REFUSALS, *zip(*rows, strict=True))


async def delete_parked_entries(driver: Driver, ids: Sequence[str]) -> None:
    if ids:
        await driver.execute(_DELETE_PARKED, ids)


async def save_sent_times(driver: Driver, id_scope: str, messages: Sequence[DecodedMessage], now: datetime) -> None:
    """Save the time of each of `messages` that is dated after `now`, the database's time, or not at all."""
    latest = now + CLOCK_TOLERANCE
    latest_text = event_time(latest).encode()
    sent_times = {}
    for message in messages:
        # Our own format has a fixed index and sorts as text, which spares nearly every message the parsing.
        headers = message.record.headers
        if len(headers) > _TIME_HEADER_INDEX and not message.decoded_headers:
            name, text = headers[_TIME_HEADER_INDEX]
            if name == "ce_time" and text and text[23:] == b"Z" and text < latest_text:
                continue
        if (sent_at := message.find_sent_at() or _NEVER) > latest:
            sent_times[message.id] = min(sent_at, _NEVER)
    if sent_times:
        await driver.execute(_SAVE_SENT_TIMES, id_scope, list(sent_times), list(sent_times.values()))


async def find_sent_times(driver: Driver, ids: Sequence[str]) -> dict[str, datetime]:
    """Return what `save_sent_times` saved, by id."""
    rows = await driver.fetch(_FIND_SENT_TIMES, ids) if ids else ()
    return {id.hex: datetime.max.replace(tzinfo=UTC) if sent_at == _NEVER else sent_at for id, sent_at in rows}


async def count_duplicates(driver: Driver, counts: Mapping[str, int]) -> None:
    if counts:
        await driver.execute(_COUNT_DUPLICATES, list(counts), list(counts.values()))


async def insert_conflicts(driver: Driver, consumer: str, id_scope: str, messages: Sequence[DecodedMessage]) -> None:
    if messages:
        rows = [
            (
                *(message.id, message.fingerprint, message.tenant, message.type, message.operation),
                *(message.record.topic, message.record.partition, message.record.offset, message.record.value),
            )
            for message in messages
        ]
        await driver.execute(_REPORT_CONFLICTS, consumer, id_scope, *zip(*rows, strict=True))


@dataclass(frozen=True, slots=True)
class SavedOperation:
    id: str
    tenant: str
    type: str
    operation: str
    outcome: str
    """applied, refused or parked"""
    receipts: list[tuple[str, bytes]]
    """The type and JSON data of each message that answered it."""


async def saved_operations(driver: Driver, consumer: str) -> AsyncIterator[SavedOperation]:
    """A consumer's whole inbox in id order, streamed within the driver's open transaction."""
    async for id, tenant, type, operation, outcome, packed in driver.cursor(
        _ALL_OF_A_CONSUMER, consumer, prefetch=2000
    ):
        receipts = [
            (dict(headers_of(each.attributes))["ce_type"].decode(), each.data or b"")
            for each in unpack_receipts(packed)
        ]
        yield SavedOperation(id.hex, tenant, type, operation, outcome, receipts)
