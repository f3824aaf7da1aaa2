"""Parked messages, for relay and consumers alike.

A transaction locks a lane's head before it changes the lane, so an append cannot race with the head's removal.
An empty lane has no row to lock: of two transactions that create it, the second violates `HEAD_CONSTRAINT`.
Call these functions in a transaction that has run `USE_INDEXES`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

import asyncpg
import msgspec

from counterfoil.contracts.envelope import Headers
from counterfoil.runtime.database import Driver, storable

RELAY = "relay"
MAX_DUE_BYTES = 4_000_000
HEAD_CONSTRAINT = "a_lane_has_one_head"
# What from_row reads. The timestamptz columns are omitted, because datetime cannot represent all of their values.
COLUMNS = (
    "id, lane, attempts, cause, topic, partition, kafka_offset, timestamp_ms, key, data, headers,"
    " inbox_id, tenant, type, operation, replies"
)

# These keep due_at and attempts in the range of their columns.
_MAX_RETRY_DELAY_S = 10**9
_MAX_ATTEMPTS = 2**31 - 1

_unpack_headers = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


@dataclass(frozen=True, slots=True)
class Setback:
    """Why a message did not go through, and when it is tried again: never, if `retry_in_s` is None."""

    cause: str
    detail: str
    attempts: int
    retry_in_s: float | None


class Parked(msgspec.Struct, kw_only=True):
    """A row of the table. The record's fields are named as aiokafka names them."""

    id: int = -1
    lane: str
    attempts: int = 0
    cause: str | None = None
    topic: str
    partition: int = -1
    offset: int = -1
    timestamp: int = -1
    key: bytes | None
    value: bytes | None
    headers: Headers
    inbox_id: str | None = None
    tenant: str = ""
    type: str = ""
    operation: str = ""
    replies: str | None = None


def lane_of(scope: str, key: bytes) -> str:
    return sha256(scope.encode() + b"\0" + key).hexdigest()[:32]


_INSERT = """
INSERT INTO counterfoil.parked (owner, lane, topic, partition, kafka_offset, timestamp_ms, key, data, headers, inbox_id,
                                tenant, type, operation, replies, state, attempts, cause, detail, due_at)
SELECT $1, lane, topic, partition, kafka_offset, timestamp_ms, key, data, headers, inbox_id,
       tenant, type, operation, replies, state, attempts, cause, detail,
       statement_timestamp() + make_interval(secs => delay_s)
FROM unnest($2::uuid[], $3::text[], $4::int[], $5::bigint[], $6::bigint[], $7::bytea[], $8::bytea[], $9::bytea[],
            $10::uuid[], $11::text[], $12::text[], $13::text[], $14::text[], $15::text[], $16::int[], $17::text[],
            $18::text[], $19::float8[])
     AS arrived (lane, topic, partition, kafka_offset, timestamp_ms, key, data, headers, inbox_id,
                 tenant, type, operation, replies, state, attempts, cause, detail, delay_s)
"""

# Statements that select by id have no condition on state: it would let the planner scan a whole partial index.
_FIND_LANES = "SELECT lane FROM counterfoil.parked WHERE id = ANY ($1)"
_DELETE = "DELETE FROM counterfoil.parked WHERE id = ANY ($1)"
_RECORD_SETBACK = """
UPDATE counterfoil.parked
SET state = $2, attempts = $3, cause = $4, detail = $5, due_at = clock_timestamp() + make_interval(secs => $6)
WHERE id = $1
"""
_FETCH_STATES = """
SELECT id, lane, attempts, state, due_at <= clock_timestamp() FROM counterfoil.parked WHERE id = ANY ($1) ORDER BY id
"""
_FETCH_DUE = f"""
SELECT {COLUMNS} FROM counterfoil.parked
WHERE id = ANY (ARRAY(SELECT counterfoil.find_due_parked_ids($1, $2, $3))) ORDER BY id
"""
_MARK_UNDECODABLE = """
UPDATE counterfoil.parked
SET state = 'dead', due_at = NULL, cause = 'unreadable',
    detail = 'the headers column is not a MessagePack list of [name, value] pairs'
WHERE id = $1 AND state || '' = 'retrying'
"""
_LOCK_HEADS = "SELECT head_lane, head_id FROM counterfoil.lock_lane_heads($1)"
# A process can outlive the move of its database, and an id below its lane's head would break the lane's order.
_REPAIR_SEQUENCE = "SELECT counterfoil.repair_sequences('counterfoil', 'parked')"


class _RowState(NamedTuple):
    state: str
    attempts: int
    cause: str | None
    detail: str | None
    delay_s: float | None


async def settle(
    driver: Driver,
    owner: str,
    *,
    arrived: Sequence[Parked] = (),
    left: Sequence[int] = (),
    setbacks: dict[str, Setback] | None = None,
) -> None:
    """Delete the rows in `left`, append `arrived` to their lanes, and give each changed lane its head.

    `setbacks` is keyed by lane. A setback belongs to the lane's first row in `arrived` if there is one, and
    otherwise to the lane's first remaining row.

    If another transaction created a lane since the caller found it empty, this can violate `HEAD_CONSTRAINT`.
    The caller must then repeat its transaction, as after a deadlock or a serialization failure.
    """
    setbacks = setbacks or {}
    if arrived:
        await driver.execute(_REPAIR_SEQUENCE)
    appended_lanes = {row.lane for row in arrived}
    shortened_lanes = {row[0].hex for row in await driver.fetch(_FIND_LANES, left)} if left else set()
    head_ids = await _lock_heads(driver, appended_lanes | shortened_lanes | setbacks.keys())
    if left:
        await driver.execute(_DELETE, left)
        head_ids = {lane: id for lane, id in head_ids.items() if lane not in shortened_lanes}
        head_ids |= await _lock_heads(driver, shortened_lanes)
    if arrived:
        await _insert_rows(driver, owner, arrived, setbacks, blocked_lanes=head_ids.keys() - setbacks.keys())
    failed_heads = [
        (head_ids[lane], *_build_failed_state(setback))
        for lane, setback in setbacks.items()
        if lane in head_ids and lane not in appended_lanes
    ]
    if failed_heads:
        await driver.executemany(_RECORD_SETBACK, failed_heads)


async def _lock_heads(driver: Driver, lanes: Collection[str]) -> dict[str, int]:
    """Return the id of each non-empty lane's head. Locking in sorted order prevents deadlocks."""
    return {lane.hex: id for lane, id in await driver.fetch(_LOCK_HEADS, sorted(lanes))} if lanes else {}


async def _insert_rows(
    driver: Driver, owner: str, rows: Sequence[Parked], setbacks: dict[str, Setback], blocked_lanes: set[str]
) -> None:
    """Insert the first row of each lane outside `blocked_lanes` as its head, and all other rows as waiting."""
    lanes_with_head = set(blocked_lanes)
    values = []
    for row in rows:
        if row.lane in lanes_with_head:
            state = _RowState("waiting", 0, row.cause, None, None)
        elif row.lane in setbacks:
            state = _build_failed_state(setbacks[row.lane])
        else:
            state = _RowState("retrying", 0, row.cause, None, 0)
        lanes_with_head.add(row.lane)
        values.append(
            (
                *(row.lane, row.topic, row.partition, row.offset, row.timestamp, row.key, row.value),
                *(msgspec.msgpack.encode(row.headers), row.inbox_id),
                # The relay takes these from outbox rows, which can hold any bytes.
                *(storable(name, len(name)) for name in (row.tenant, row.type, row.operation)),
                *(row.replies, *state),
            )
        )
    await driver.execute(_INSERT, owner, *zip(*values, strict=True))


def _build_failed_state(setback: Setback) -> _RowState:
    delay_s = None if setback.retry_in_s is None else min(setback.retry_in_s, _MAX_RETRY_DELAY_S)
    return _RowState(
        "dead" if delay_s is None else "retrying",
        min(setback.attempts, _MAX_ATTEMPTS),
        storable(setback.cause, 200),
        storable(setback.detail),
        delay_s,
    )


async def runnable(driver: Driver, ids: Sequence[int]) -> dict[int, int]:
    """Return the attempt count, by id, of those rows that may be tried now. `ids` is a prefix of each lane."""
    is_due_by_lane: dict[object, bool] = {}
    return {
        id: attempts
        for id, lane, attempts, state, is_due in await driver.fetch(_FETCH_STATES, ids)
        if state != "dismissed" and is_due_by_lane.setdefault(lane, bool(is_due))
    }


async def promote(driver: Driver, lanes: Collection[str]) -> None:
    """Make the first row of each lane its head. Call it after deleting or dismissing rows."""
    await _lock_heads(driver, lanes)


async def due(driver: Driver, owner: str, limit: int) -> list[Parked]:
    """Return at most `limit` rows in id order: a prefix of each lane whose head is due.

    A row with undecodable headers ends its lane's prefix. Once it is the head, it becomes a dead letter.
    """
    rows: list[Parked] = []
    truncated_lanes = set()
    for record in await driver.fetch(_FETCH_DUE, owner, limit, MAX_DUE_BYTES):
        if record["lane"] in truncated_lanes:
            continue
        row = from_row(record)
        if row.headers or _decode_headers(record["headers"]) is not None:
            rows.append(row)
        else:
            truncated_lanes.add(record["lane"])
            await driver.execute(_MARK_UNDECODABLE, row.id)
    return rows


def _decode_headers(packed_headers: bytes) -> Headers | None:
    try:
        return _unpack_headers(packed_headers)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None


def from_row(row: asyncpg.Record) -> Parked:
    """Convert a row that has `COLUMNS`. Undecodable headers become empty, so that the row can be dismissed."""
    return Parked(
        id=row["id"],
        lane=row["lane"].hex,
        attempts=row["attempts"],
        cause=row["cause"],
        topic=row["topic"],
        partition=row["partition"],
        offset=row["kafka_offset"],
        timestamp=row["timestamp_ms"],
        key=row["key"],
        value=row["data"],
        headers=_decode_headers(row["headers"]) or [],
        inbox_id=row["inbox_id"] and row["inbox_id"].hex,
        tenant=row["tenant"],
        type=row["type"],
        operation=row["operation"],
        replies=row["replies"],
    )


async def any_parked(driver: Driver, owner: str) -> bool:
    return bool(await driver.fetchval("SELECT counterfoil.has_parked_rows($1)", owner))


async def held(driver: Driver, lanes: Collection[str]) -> set[str]:
    """Return those of `lanes` that have a parked row."""
    return {row[0].hex for row in await driver.fetch("SELECT counterfoil.find_blocked_lanes($1)", list(lanes))}
