"""Stages 3 and 7: read what a window needs from the database, and write what became of it."""

from collections.abc import Sequence
from datetime import datetime

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.pipeline.decode import compute_placeholder_id
from counterfoil.consumers.pipeline.types import Decoded, DecodedMessage, InboxSnapshot, ReidentifiedRecord, WriteSet
from counterfoil.consumers.store import inbox, parked_rows, published_replies
from counterfoil.consumers.store.consumers import ConsumerState
from counterfoil.outbox import enqueue_sealed
from counterfoil.runtime import Driver, parked


async def load_record_snapshot(
    driver: Driver, consumer: Consumer, state: ConsumerState, window: Sequence[Decoded]
) -> InboxSnapshot:
    """Load the snapshot of records from Kafka. In the usual case that is one query."""
    messages = [message for message in window if isinstance(message, DecodedMessage)]
    entries = await inbox.find_entries(driver, [message.id for message in messages])
    if not (unseen := [message for message in messages if message.id not in entries]):
        return InboxSnapshot(entries=entries)
    ids = [message.id for message in unseen]
    published, rejected = await _load_published(driver, state, ids)
    # A rebuild reads partitions in another order, and must not let a rejected payload win this time.
    if consumer.projection:
        rejected |= await inbox.find_rejected_payloads(driver, ids)
    keys = {message.compute_ordering_key(state.id_scope) for message in unseen} if state.has_parked else ()
    return InboxSnapshot(
        entries=entries,
        rejected_payloads=rejected,
        dismissed_ids=await _find_dismissed(driver, state.id_scope, unseen) if state.has_nameless else frozenset(),
        pruned_sent_at=await inbox.find_sent_times(driver, ids) if state.pruned_until else {},
        published_replies=published,
        blocked_keys=await parked.held(driver, keys) if keys else frozenset(),
    )


async def load_parked_snapshot(driver: Driver, state: ConsumerState, window: Sequence[Decoded]) -> InboxSnapshot:
    rows = [message.record for message in window if isinstance(message.record, parked.Parked)]
    # A row that another process has reidentified since it was read would be deleted as a duplicate of itself.
    identified_ids = await parked_rows.find_identified_ids(driver, [row.id for row in rows if not row.type])
    stale_keys = {row.lane for row in rows if row.id in identified_ids}
    row_ids = [row.id for row in rows if row.lane not in stale_keys]
    new_ids = [message.id for message in window if isinstance(message, ReidentifiedRecord)]
    ids = [message.id for message in window if isinstance(message, DecodedMessage)]
    return InboxSnapshot(
        runnable_attempts=await parked.runnable(driver, row_ids),
        entries=await inbox.find_entries(driver, new_ids),
        pruned_sent_at=await inbox.find_sent_times(driver, new_ids),
        published_replies=(await _load_published(driver, state, ids))[0],
    )


async def apply_write_set(driver: Driver, consumer: Consumer, id_scope: str, now: datetime, writes: WriteSet) -> None:
    """Write everything but the positions. `now` is the transaction's time by the database's clock."""
    await inbox.delete_parked_entries(driver, writes.deleted_entry_ids)
    await inbox.insert_entries(driver, id_scope, writes.new_entries)
    await inbox.save_sent_times(driver, id_scope, [message for message, _ in writes.new_entries], now)
    await inbox.finalize_entries(driver, writes.finalized_entries)
    await inbox.save_refusals(
        driver, {message.id: result.refusal for message, result in writes.refusals if result.refusal is not None}
    )
    await inbox.count_duplicates(driver, writes.duplicate_counts)
    await inbox.insert_conflicts(driver, consumer.name, id_scope, writes.conflicts)
    await enqueue_sealed(driver, writes.envelopes)

    unparked_ids = [*writes.finalized_entries, *writes.deleted_entry_ids]
    await parked_rows.pop_decoded_payloads(driver, unparked_ids)
    await parked_rows.save_decoded_payloads(
        driver, [message for message, _ in writes.parked_messages if message.route and consumer.replies(message.route)]
    )
    await parked_rows.update_identities(driver, writes.reidentified_rows)
    await parked.settle(
        driver,
        consumer.name,
        arrived=writes.inserted_rows,
        left=writes.deleted_row_ids,
        setbacks=writes.failed_attempts,
    )


async def _load_published(driver: Driver, state: ConsumerState, ids: Sequence[str]) -> published_replies.Published:
    return await published_replies.find_published(driver, ids if state.has_published_replies else ())


async def _find_dismissed(driver: Driver, id_scope: str, messages: Sequence[DecodedMessage]) -> set[str]:
    """A dismissal stays final when a corrected decoder finds an identity in the same record."""
    ids = {compute_placeholder_id(id_scope, message.record): message.id for message in messages}
    entries = await inbox.find_entries(driver, list(ids))
    return {ids[placeholder_id] for placeholder_id, entry in entries.items() if entry.outcome == "refused"}
