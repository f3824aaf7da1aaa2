"""SQL for replies that are in Kafka but not in the inbox, and for the checkpoint of the search for them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec
from aiokafka import TopicPartition

from counterfoil.contracts import Envelope
from counterfoil.runtime import Driver

# A logical restore gives the row another xmin, and every other kind starts another server process.
IS_CHECKPOINT_VALID = (
    "reply_checkpoints.server_started_at = pg_postmaster_start_time() AND reply_checkpoints.xmin = written_by::xid"
)

# With no checkpoint, the last outcome in the inbox bounds what can be missing. The hour allows for the relay's clock.
_READ_CHECKPOINT = """
SELECT (SELECT offsets FROM counterfoil.reply_checkpoints WHERE id_scope = $1),
       coalesce(
           (SELECT max(handled_at) FROM counterfoil.inbox WHERE consumer = $1),
           (SELECT min(applied_at) FROM counterfoil.migrations)
       ) - interval '1 hour',
       pg_postmaster_start_time()
"""
_SAVE_CHECKPOINT = f"""
INSERT INTO counterfoil.reply_checkpoints
SELECT $1, $2, CASE WHEN $4 THEN pg_postmaster_start_time() END, pg_current_xact_id()
WHERE pg_postmaster_start_time() = $3
ON CONFLICT (id_scope) DO UPDATE
SET offsets = excluded.offsets, server_started_at = excluded.server_started_at, written_by = excluded.written_by
WHERE ({IS_CHECKPOINT_VALID.replace("written_by", "reply_checkpoints.written_by")}) IS NOT TRUE
"""
_ADVANCE_CHECKPOINT = f"""
UPDATE counterfoil.reply_checkpoints SET offsets = $2, written_by = pg_current_xact_id()
WHERE id_scope = $1 AND {IS_CHECKPOINT_VALID}
"""
_SAVE_REPLIES = """
WITH saved AS (
    INSERT INTO counterfoil.published_replies (id_scope, inbox_id, reply_id, envelope)
    SELECT $1, * FROM unnest($2::uuid[], $3::text[], $4::bytea[]) AS reply (inbox_id, reply_id, envelope)
    WHERE coalesce((SELECT outcome FROM counterfoil.inbox WHERE id = inbox_id), 'parked') = 'parked'
    ORDER BY 2, 3 ON CONFLICT DO NOTHING RETURNING true
) SELECT count(*) FROM saved
"""
_FIND = """
SELECT inbox_id, reply_id, envelope FROM counterfoil.published_replies WHERE inbox_id = ANY ($1::uuid[])
ORDER BY inbox_id, length(reply_id), reply_id
"""
_DELETE_SETTLED = """
DELETE FROM counterfoil.published_replies
WHERE id_scope = $1 AND (SELECT outcome FROM counterfoil.inbox WHERE id = inbox_id) <> 'parked'
"""

_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_offsets = msgspec.json.Decoder(list[tuple[str, int, int]]).decode


class PublishedReply(NamedTuple):
    inbox_id: str
    reply_id: str
    envelope: Envelope


class Published(NamedTuple):
    replies: dict[str, list[Envelope]]
    """The receipts or the refusal of each operation, by inbox id."""
    rejected_payloads: set[tuple[str, bytes]]
    """The inbox id and the last 16 bytes of the fingerprint of each conflict notice."""


class Checkpoint(NamedTuple):
    id_scope: str
    offsets: dict[TopicPartition, int] | None
    known_until: datetime
    """Where a search starts if there are no `offsets`."""
    server_started_at: datetime
    """Of the server that was asked. Progress is saved only on the same one."""


async def read_checkpoint(driver: Driver, id_scope: str) -> Checkpoint:
    ((saved, known_until, server_started_at),) = await driver.fetch(_READ_CHECKPOINT, id_scope)
    offsets = saved and {TopicPartition(topic, number): offset for topic, number, offset in _decode_offsets(saved)}
    return Checkpoint(id_scope, offsets, known_until, server_started_at)


async def save_checkpoint(
    driver: Driver, previous: Checkpoint, offsets: Mapping[TopicPartition, int], *, is_complete: bool
) -> None:
    """Save the progress of a search, unless another process has completed it. A complete one is valid."""
    arguments = previous.id_scope, _encode_offsets(offsets), previous.server_started_at, is_complete
    await driver.execute(_SAVE_CHECKPOINT, *arguments)


async def advance_checkpoint(driver: Driver, id_scope: str, offsets: Mapping[TopicPartition, int]) -> None:
    """Move the checkpoint if it is valid, and delete the saved replies that the inbox now holds."""
    await driver.execute(_ADVANCE_CHECKPOINT, id_scope, _encode_offsets(offsets))
    await driver.execute(_DELETE_SETTLED, id_scope)


async def save_replies(driver: Driver, checkpoint: Checkpoint, replies: Sequence[PublishedReply]) -> int:
    """Save those of `replies` whose operation has no final outcome in the inbox, and return their number."""
    rows = [(reply.inbox_id, reply.reply_id, msgspec.msgpack.encode(reply.envelope)) for reply in replies]
    return int(await driver.fetchval(_SAVE_REPLIES, checkpoint.id_scope, *zip(*rows, strict=True))) if rows else 0


async def find_published(driver: Driver, inbox_ids: Sequence[str]) -> Published:
    published = Published({}, set())
    for inbox_id, reply_id, envelope in await driver.fetch(_FIND, inbox_ids) if inbox_ids else ():
        if fingerprint := reply_id.partition("-conflict-")[2]:
            published.rejected_payloads.add((inbox_id.hex, bytes.fromhex(fingerprint)))
        else:
            published.replies.setdefault(inbox_id.hex, []).append(_decode_envelope(envelope))
    return published


def _encode_offsets(offsets: Mapping[TopicPartition, int]) -> bytes:
    return msgspec.json.encode([(*partition, offset) for partition, offset in offsets.items()])
