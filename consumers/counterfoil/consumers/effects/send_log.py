"""Records each send in Kafka before it is made, and finds the sends that the database has lost.

Nothing in a database proves that it was not restored: a snapshot starts exactly as after a crash. So the log is the
witness. An event that is in the log and not in `effect_events` was lost, whatever the kind of restore or failover, and
a restart that lost nothing puts no effect in doubt.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime

import msgspec
from aiokafka import ConsumerRecord
from aiokafka.errors import OffsetOutOfRangeError
from asyncpg import SerializationError
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.effects.progress import LoggedEvent
from counterfoil.consumers.effects.send_log_topic import SendLogTopic
from counterfoil.contracts import CounterfoilError
from counterfoil.runtime import Driver, Settings, connect, describe, transaction

log = logging.getLogger("counterfoil.effects")

# With reasons of the maximum length, this many outcomes fit in one Kafka record.
_MAX_OUTCOMES_PER_RECORD = 25
_BUSY_S = 0.1

_decode_events = msgspec.json.Decoder(list[LoggedEvent]).decode

_READ_POSITION = "SELECT record_key, next_offset FROM counterfoil.send_log"
# No row matches if the database was restored after `$1` was read. The commit need not be flushed: if a crash undoes
# it, the same records are compared again.
_ADVANCE_POSITION = """
UPDATE counterfoil.send_log SET next_offset = greatest(next_offset, $2), checked_at = now() WHERE next_offset >= $1
RETURNING set_config('synchronous_commit', 'off', true)
"""
_RESET_POSITION = "UPDATE counterfoil.send_log SET next_offset = 0 WHERE next_offset = $1"
_SKIP_EXPIRED = "UPDATE counterfoil.send_log SET next_offset = $2 WHERE next_offset = $1 RETURNING checked_at"
_INSERT_LOST = """
INSERT INTO counterfoil.lost_effect_events (effect_id, stage, at, deadline_at, code, reason)
SELECT * FROM unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::timestamptz[], $5::text[], $6::text[])
    AS logged (effect_id, stage, at)
WHERE (
    SELECT true FROM counterfoil.effect_events
    WHERE effect_id = logged.effect_id AND stage = logged.stage AND at = logged.at LIMIT 1
) IS NULL
ON CONFLICT DO NOTHING RETURNING true
"""
_CONFIRM_SENDS = "SELECT counterfoil.confirm_sends($1, $2, $3), set_config('synchronous_commit', 'off', true)"
_FIND_UNSAFE_SENDS = """
SELECT effect_id FROM counterfoil.lost_effect_events
WHERE effect_id = ANY ($1::uuid[]) AND (NOT recovered OR at = ANY ($2::timestamptz[]))
"""
# Whether `recover_lost_events` can return anything for the effect with this `id`.
MAY_HAVE_LOST_EVENTS = """
(SELECT unlogged_since IS NOT NULL FROM counterfoil.send_log)
OR (SELECT true FROM counterfoil.lost_effect_events WHERE effect_id = id AND NOT recovered LIMIT 1)
"""
_RECOVER_EVENTS = """
WITH unlogged AS (
    INSERT INTO counterfoil.lost_effect_events (effect_id, stage, at, deadline_at, recovered)
    SELECT id, 'UNLOGGED', unlogged_since, unlogged_until + make_interval(secs => deadline_s), true
    FROM counterfoil.send_log, counterfoil.effects WHERE unlogged_since IS NOT NULL AND id = ANY ($1::uuid[])
    ON CONFLICT DO NOTHING RETURNING *
), logged AS (
    UPDATE counterfoil.lost_effect_events SET recovered = true
    WHERE effect_id = ANY ($1::uuid[]) AND NOT recovered RETURNING *
)
SELECT effect_id, stage, at, deadline_at, code, reason FROM (TABLE unlogged UNION ALL TABLE logged) lost ORDER BY at
"""
_OPEN_UNLOGGED_PERIOD = """
UPDATE counterfoil.send_log SET unlogged_since = least(unlogged_since, $1), unlogged_until = now()
WHERE $1 <= now() RETURNING unlogged_since
"""
_CLOSE_UNLOGGED_PERIOD = """
UPDATE counterfoil.send_log SET unlogged_since = NULL, unlogged_until = NULL
WHERE unlogged_since IS NOT NULL RETURNING true
"""
_FIND_BACKUP_TIME_BEFORE_LOG = """
SELECT max(handled_at) FROM counterfoil.inbox
WHERE consumer = (SELECT id_scope FROM counterfoil.consumers WHERE name = $1)
HAVING max(handled_at) < (SELECT created_at FROM counterfoil.send_log)
"""


class SendLog:
    """The send log of one database, as one process uses it. It connects to Kafka on first use."""

    def __init__(self, engine: AsyncEngine, settings: Settings) -> None:
        self._engine = engine
        self._topic = SendLogTopic(settings)
        self._record_key: bytes | None = None
        self._checked_offset: int | None = None
        self._last_send_at = -math.inf
        self._pending_outcomes: list[LoggedEvent] = []

    @property
    def is_busy(self) -> bool:
        """Whether a send was recorded within `_BUSY_S`, and no other record was left to compare."""
        return time.monotonic() - self._last_send_at < _BUSY_S and not self._pending_outcomes

    async def find_lost_events(self, *, only_if_used: bool = False) -> None:
        """Copy to `lost_effect_events` each event in the log that the database lacks.

        With `only_if_used`, Kafka is not contacted unless the database has read from the log before.
        """
        await self._append_pending_outcomes()
        end_offset = None
        while True:
            # Read before the end offset, or another process could advance the position past it.
            offset = await self._read_position()
            if only_if_used and offset == 0:
                return
            if end_offset is None:
                end_offset = await self._topic.fetch_end_offset()
                if offset > end_offset:
                    log.warning("the send log ends at offset %d, below %d: reading it again", end_offset, offset)
                    async with transaction(self._engine) as connection:
                        await connection.execute(_RESET_POSITION, offset)
                    end_offset = None
                    continue
            if offset >= end_offset:
                self._checked_offset = offset
                return
            try:
                records, next_offset = await self._topic.fetch_page(offset)
            except OffsetOutOfRangeError:
                await self._skip_expired_records(offset)
                end_offset = None
                continue
            async with transaction(self._engine) as connection:
                await _store_lost_events(connection, offset, next_offset, self._decode_records(records))

    async def record_sends(self, sends: Sequence[LoggedEvent]) -> set[str]:
        """Append sends whose claim has committed, and return the ids of the effects that must not be sent.

        Those have an earlier event that the database lost, or the database has since lost the claim itself.
        """
        self._last_send_at = -math.inf
        offset = await self._append_events(sends)
        arguments = [send.effect_id for send in sends], [send.at for send in sends]
        if offset == self._checked_offset:
            # No other record was appended since the last check, so there is nothing to fetch.
            async with connect(self._engine) as connection:
                # The statement autocommits, at the database's default isolation level.
                with suppress(SerializationError):
                    if await connection.fetchval(_CONFIRM_SENDS, offset, *arguments):
                        self._checked_offset, self._last_send_at = offset + 1, time.monotonic()
                        return set()
        await self.find_lost_events()
        async with transaction(self._engine) as connection:
            # Compared again, since the position does not cover `offset` if the topic was recreated.
            await _insert_lost_events(connection, sends)
            return {row[0].hex for row in await connection.fetch(_FIND_UNSAFE_SENDS, *arguments)}

    async def record_outcomes(self, outcomes: Sequence[LoggedEvent], timeout_s: float) -> None:
        """Append outcomes that have committed. If Kafka does not take them, `find_lost_events` tries again."""
        self._pending_outcomes += outcomes
        try:
            async with asyncio.timeout(timeout_s):
                await self._append_pending_outcomes()
        except Exception as error:
            log.warning("could not append %d outcomes to the send log yet: %s", len(outcomes), describe(error))

    async def aclose(self) -> None:
        await self._topic.close()

    async def _append_pending_outcomes(self) -> None:
        while outcomes := self._pending_outcomes[:_MAX_OUTCOMES_PER_RECORD]:
            del self._pending_outcomes[: len(outcomes)]
            try:
                await self._append_events(outcomes)
            except BaseException:
                self._pending_outcomes += outcomes
                raise

    async def _append_events(self, events: Sequence[LoggedEvent]) -> int:
        if self._record_key is None:
            await self._read_position()
        assert self._record_key is not None
        return await self._topic.append_record(self._record_key, msgspec.json.encode(events))

    async def _read_position(self) -> int:
        async with connect(self._engine) as connection:
            ((record_key, next_offset),) = await connection.fetch(_READ_POSITION)
        self._record_key = record_key.encode()
        return int(next_offset)

    def _decode_records(self, records: Iterable[ConsumerRecord]) -> list[LoggedEvent]:
        events = []
        for record in records:
            if record.key == self._record_key:
                try:
                    events += _decode_events(record.value or b"")
                except msgspec.DecodeError:
                    log.warning("skipped offset %d of the send log, which is not a list of events", record.offset)
        return events

    async def _skip_expired_records(self, offset: int) -> None:
        if (start_offset := await self._topic.fetch_start_offset()) <= offset:
            return
        async with transaction(self._engine) as connection:
            checked_at = await connection.fetchval(_SKIP_EXPIRED, offset, start_offset)
            # At offset 0 this is a new database, and the expired records were those of others.
            if checked_at is not None and offset > 0:
                log.error("offsets %d to %d of the send log expired before they were read", offset, start_offset - 1)
                await open_unlogged_period(connection, checked_at)


async def _store_lost_events(connection: Driver, offset: int, next_offset: int, events: Sequence[LoggedEvent]) -> bool:
    """Compare the events from `offset` up to `next_offset`. Return False if the stored position is below `offset`."""
    if await connection.fetchval(_ADVANCE_POSITION, offset, next_offset) is None:
        return False
    await _insert_lost_events(connection, events)
    return True


async def _insert_lost_events(connection: Driver, events: Sequence[LoggedEvent]) -> None:
    columns = zip(*map(msgspec.structs.astuple, events), strict=True)
    if events and (inserted_rows := await connection.fetch(_INSERT_LOST, *columns)):
        log.warning(
            "the database lacks %d events of the send log, as after a restore: their effects are looked up first",
            len(inserted_rows),
        )


async def recover_lost_events(connection: Driver, effect_ids: Collection[str]) -> dict[str, list[LoggedEvent]]:
    """Return each effect's lost events, oldest first, and mark them as recovered.

    The caller must hold the effects' row locks, and apply the events in the same transaction.
    """
    events = defaultdict(list)
    for effect_id, *columns in await connection.fetch(_RECOVER_EVENTS, list(effect_ids)):
        events[effect_id.hex].append(LoggedEvent(effect_id, *columns))
    return events


async def open_unlogged_period(connection: Driver, since: datetime) -> datetime:
    """Treat every effect as possibly sent between `since` and now, until `close_unlogged_period`.

    That includes the effects that are scheduled later. Returns the period's start, which a later call never raises.
    """
    if since.tzinfo is None:
        raise CounterfoilError(f"since must be a timezone-aware datetime, got {since.isoformat()}")
    start: datetime | None = await connection.fetchval(_OPEN_UNLOGGED_PERIOD, since)
    if start is None:
        raise CounterfoilError(f"since must not be in the future, got {since.isoformat()}")
    log.warning(
        "effects may have been sent since %s with no record: each is looked up first, until"
        " `counterfoil holds restored --end`",
        start.isoformat(),
    )
    return start


async def close_unlogged_period(connection: Driver) -> bool:
    """Return whether a period was open. Effects that it has already put in doubt stay in doubt."""
    return bool(await connection.fetchval(_CLOSE_UNLOGGED_PERIOD))


async def report_restore(connection: Driver, consumer_name: str) -> None:
    """Tell the effects that the database has lost messages that `consumer_name` had handled.

    The send log covers a backup that was taken after the log was created. For an older backup, this opens the
    unlogged period at the consumer's last handled message.
    """
    if (backup_time := await connection.fetchval(_FIND_BACKUP_TIME_BEFORE_LOG, consumer_name)) is not None:
        await open_unlogged_period(connection, backup_time)
