"""Looks at parked messages, and retries or dismisses the dead ones."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.points import AdminError
from counterfoil.consumers.delivery import Delivery
from counterfoil.consumers.pipeline.replies import build_refusal, sanitize_refusal
from counterfoil.consumers.pipeline.types import NO_LISTENER, TOO_OLD, UNREADABLE, InboxEntry, RefusalDetails
from counterfoil.consumers.store import consumers, inbox, listeners, parked_rows, positions, published_replies
from counterfoil.contracts import Envelope
from counterfoil.contracts.envelope import event_time
from counterfoil.outbox.writer import enqueue_sealed
from counterfoil.runtime import Driver, connect, parked, transaction
from counterfoil.runtime.database import storable
from counterfoil.runtime.parked import RELAY, Parked

_ROWS_AT_A_TIME = 100

_SELECTED = """
($1::bigint[] IS NULL OR id = ANY ($1)) AND ($2::text IS NULL OR owner = $2) AND ($3::text IS NULL OR cause = $3)
AND ($4::text IS NULL OR tenant = $4)
"""
# No index holds every state, so ids are followed through the primary key, and the rest through the lanes' heads.
_BY_ID, _HEADS, _UNDISMISSED = "id = ANY ($1)", "state IN ('retrying', 'dead')", "state <> 'dismissed'"
_MESSAGES = """
SELECT id, owner, state, cause, detail, attempts, parked_at, due_at, tenant, type, operation,
       topic, nullif(partition, -1), nullif(kafka_offset, -1),
       (SELECT count(*) FROM counterfoil.parked later
        WHERE later.lane = parked.lane AND later.id > parked.id AND later.state <> 'dismissed')
FROM counterfoil.parked
"""
# `+ 0` keeps the planner from walking the primary key through all that was ever dismissed.
_LIST = f"""{_MESSAGES} WHERE id = ANY (ARRAY(
    SELECT id FROM counterfoil.parked WHERE {{among}} AND {_SELECTED} AND state = ANY ($5) AND id + 0 > $6
    ORDER BY id + 0 LIMIT $7
)) ORDER BY id
"""
_OF_OPERATION = f"""{_MESSAGES}
WHERE hashtext(tenant || operation) = hashtext($1::text || $2::text) AND tenant = $1 AND operation = $2
ORDER BY id + 0 LIMIT 100
"""
_AHEAD = (
    f"SELECT id FROM counterfoil.parked WHERE lane = (SELECT lane FROM counterfoil.parked WHERE id = $1) AND {_HEADS}"
)
_GROUPS = f"""
SELECT owner, cause, count(*), min(parked_at), min(id + 0) FROM counterfoil.parked
WHERE {_HEADS} AND state = 'dead' AND tenant = coalesce($1, tenant) GROUP BY owner, cause ORDER BY 3 DESC, 5 LIMIT $2
"""
_DEAD = "(state = 'dead' OR ({} AND state <> 'dismissed'))"
_DEAD_IDS = f"""
SELECT owner, array_agg(id ORDER BY id) FROM counterfoil.parked WHERE {{among}} AND {_SELECTED} AND {_DEAD.format("$5")}
GROUP BY owner
"""
_STILL_DEAD = (
    f"SELECT {parked.COLUMNS} FROM counterfoil.parked WHERE id = ANY ($1) AND {_DEAD.format('$2')} ORDER BY id"
)
_RETRY = "UPDATE counterfoil.parked SET state = 'retrying', due_at = now(), attempts = 0 WHERE id = ANY ($1)"
_DISMISS = """
UPDATE counterfoil.parked
SET state = 'dismissed', due_at = NULL, detail = concat('dismissed: ', $2::text, E'\\n', detail)
WHERE id = ANY ($1)
"""
_LOCK_RELAY = f"SELECT FROM counterfoil.leases WHERE name = '{RELAY}' FOR UPDATE"


@dataclass(frozen=True, slots=True)
class Selection:
    """Parked messages that match all that is given."""

    ids: Sequence[int] | None = None
    owner: str | None = None
    cause: str | None = None
    tenant: str | None = None

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.ids, self.owner, self.cause, self.tenant

    def among(self, heads_only: bool) -> str:
        return _BY_ID if self.ids is not None else _HEADS if heads_only else _UNDISMISSED


@dataclass(frozen=True, slots=True)
class DeadLetterGroup:
    owner: str
    cause: str
    count: int
    since: datetime
    first_id: int


@dataclass(frozen=True, slots=True)
class ParkedMessage:
    id: int
    owner: str
    state: str
    cause: str | None
    detail: str | None
    attempts: int
    parked_at: datetime
    due_at: datetime | None
    tenant: str
    type: str
    operation: str
    topic: str
    partition: int | None
    offset: int | None
    behind: int
    """How many later messages of its key wait for it."""


async def list_parked(
    engine: AsyncEngine, selection: Selection, *, states: Sequence[str] = ("dead",), after: int = 0, limit: int = 100
) -> list[ParkedMessage]:
    """Oldest first, from the id that follows `after`."""
    everywhere = selection.ids is None and "dismissed" in states
    among = "true" if everywhere else selection.among(heads_only="waiting" not in states)
    async with transaction(engine) as driver:
        rows = await driver.fetch(_LIST.format(among=among), *selection.arguments, states, after, limit)
    return [ParkedMessage(*row) for row in rows]


async def parked_copies(engine: AsyncEngine, tenant: str, operation: str) -> list[ParkedMessage]:
    """Those of one operation, in any state."""
    async with transaction(engine) as driver:
        return [ParkedMessage(*row) for row in await driver.fetch(_OF_OPERATION, tenant, operation)]


async def lane_head(engine: AsyncEngine, id: int) -> int | None:
    """The id of the parked message for which this one waits."""
    async with transaction(engine) as driver:
        head: int | None = await driver.fetchval(_AHEAD, id)
    return head


async def dead_letter_groups(
    engine: AsyncEngine, tenant: str | None = None, limit: int | None = None
) -> list[DeadLetterGroup]:
    """By owner and cause, the largest first."""
    async with transaction(engine) as driver:
        return [DeadLetterGroup(*row) for row in await driver.fetch(_GROUPS, tenant, limit)]


async def would_change(engine: AsyncEngine, selection: Selection, *, dismissing: bool) -> list[int]:
    """The ids that retrying or dismissing would take just now."""
    if not dismissing and selection.cause == TOO_OLD:
        return []
    chosen = await _choose(engine, selection, dismissing and _takes_queued(selection))
    return sorted(id for ids in chosen.values() for id in ids)


async def parked_record(engine: AsyncEngine, id: int) -> Parked | None:
    """A parked message's key, headers and value, byte for byte."""
    async with connect(engine) as driver:
        row = await driver.fetchrow(f"SELECT {parked.COLUMNS} FROM counterfoil.parked WHERE id = $1", id)
    return None if row is None else parked.from_row(row)


async def retry_dead_letters(engine: AsyncEngine, selection: Selection) -> list[int]:
    """Give them fresh attempts, under their own identity and in their place. Returns their ids.

    One that is older than the consumer's retention may have been applied already, and stays dead.
    """
    return await _change(engine, selection, _retry)


async def dismiss_dead_letters(engine: AsyncEngine, selection: Selection, reason: str) -> list[int]:
    """Refuse them for good, and let their keys move on. Their bytes stay in the table. Returns their ids.

    Selecting a cause that is known before any attempt also takes those that still wait behind another.
    """
    return await _change(engine, selection, partial(_dismiss, reason=reason), _takes_queued(selection))


def _takes_queued(selection: Selection) -> bool:
    return selection.cause in (UNREADABLE, TOO_OLD)


async def _choose(engine: AsyncEngine, selection: Selection, queued_too: bool) -> dict[str, list[int]]:
    query = _DEAD_IDS.format(among=selection.among(heads_only=not queued_too))
    async with transaction(engine) as driver:
        return {row[0]: row[1] for row in await driver.fetch(query, *selection.arguments, queued_too)}


async def _change(
    engine: AsyncEngine,
    selection: Selection,
    change: Callable[[Driver, str, list[Parked]], Awaitable[list[int]]],
    queued_too: bool = False,
) -> list[int]:
    # Chosen once, so that a letter which dies again meanwhile is not taken twice.
    chosen = await _choose(engine, selection, queued_too)
    changed = []
    for owner, ids in chosen.items():
        for start in range(0, len(ids), _ROWS_AT_A_TIME):
            async with transaction(engine) as driver:
                if owner == RELAY:
                    await driver.execute(_LOCK_RELAY)
                else:
                    await positions.touch_positions(
                        driver, owner, await positions.read_positions(driver, owner, lock=True)
                    )
                rows = await driver.fetch(_STILL_DEAD, ids[start : start + _ROWS_AT_A_TIME], queued_too)
                changed += await change(driver, owner, [parked.from_row(row) for row in rows])
    return changed


async def _retry(driver: Driver, owner: str, rows: list[Parked]) -> list[int]:
    ids = [row.id for row in rows if row.cause != TOO_OLD]
    await driver.execute(_RETRY, ids)
    return ids


async def _dismiss(driver: Driver, owner: str, rows: list[Parked], reason: str) -> list[int]:
    if owner != RELAY:
        await _refuse_operations(driver, owner, rows, sanitize_refusal("dismissed", reason))
    ids = [row.id for row in rows]
    await driver.execute(_DISMISS, ids, storable(reason))
    await parked.promote(driver, {row.lane for row in rows})
    return ids


async def _refuse_operations(driver: Driver, consumer_name: str, rows: list[Parked], refusal: RefusalDetails) -> None:
    """Make the refusal final, and publish it where this consumer answers the request."""
    ids = [row.inbox_id for row in rows if row.inbox_id]
    reply_topics = await listeners.read_reply_topics(driver, consumer_name)
    published = (await published_replies.find_published(driver, ids)).replies
    payloads = await parked_rows.pop_decoded_payloads(driver, ids)
    state = await consumers.read_consumer_state(driver, consumer_name)
    time = event_time(datetime.now(UTC))
    entries: dict[str, InboxEntry] = {}
    outgoing: list[Envelope] = []
    for row in rows:
        assert row.inbox_id is not None
        # An operation that is too old may have been applied long ago, and one that is published has its outcome.
        topic = None if row.cause == TOO_OLD or row.inbox_id in published else reply_topics.get(row.type, row.replies)
        if topic is not None and state.needs_reply_recovery and row.partition >= 0:
            raise AdminError(
                f"consumer {consumer_name} has not run since its database was started, restored or upgraded, so an"
                " outcome may be in Kafka already: start it, then dismiss"
            )
        request = Delivery(row.tenant, row.type, row.operation, row.inbox_id, row)
        payload = None if row.cause in (UNREADABLE, NO_LISTENER) else payloads.get(row.inbox_id, row.value)
        notices = build_refusal(state.id_scope, request, topic, refusal, payload, time)
        entries[row.inbox_id] = InboxEntry(b"", "refused", inbox.pack_receipts(notices))
        outgoing += notices
    await inbox.finalize_entries(driver, entries)
    await inbox.save_refusals(driver, dict.fromkeys(entries, refusal))
    await enqueue_sealed(driver, outgoing)
