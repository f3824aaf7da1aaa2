"""Stage 4: decides what each message of a window is, from what the database holds about it. Pure."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from msgspec.structs import replace

from counterfoil.consumers.pipeline.replies import is_refusal
from counterfoil.consumers.pipeline.types import (
    TOO_OLD,
    Classified,
    Conflicting,
    Decoded,
    DecodedMessage,
    Duplicate,
    Expired,
    Failure,
    IgnoredRecord,
    InboxSnapshot,
    New,
    Reidentified,
    ReidentifiedRecord,
    Restored,
    Skipped,
    Stale,
)
from counterfoil.contracts import same_payload
from counterfoil.runtime.parked import Parked

_TOO_OLD = Failure(
    TOO_OLD, "it was sent before the oldest identity still kept, so it may have been applied already", False
)


def classify_records(
    window: Sequence[Decoded],
    snapshot: InboxSnapshot,
    pruned_until: datetime | None,
    handled_below: Mapping[tuple[str, int], int],
) -> list[Classified]:
    """Classify records from Kafka. One below its partition's offset in `handled_below` is never new."""
    classified: list[Classified] = []
    entries = snapshot.entries
    claimed_fingerprints: dict[str, bytes] = {}
    is_restricted = bool(handled_below or snapshot.dismissed_ids or snapshot.rejected_payloads)
    for message in window:
        if isinstance(message, IgnoredRecord):
            classified.append(Skipped(message))
        elif message.id in entries:
            classified.append(_compare_payload(message, entries[message.id].fingerprint))
        elif message.id in claimed_fingerprints:
            classified.append(_compare_payload(message, claimed_fingerprints[message.id]))
        elif is_restricted and (exclusion := _find_exclusion(message, snapshot, handled_below)):
            classified.append(exclusion)
        else:
            claimed_fingerprints[message.id] = message.fingerprint
            is_too_old = pruned_until is not None and _is_too_old(message, snapshot, pruned_until)
            classified.append(_classify_unsettled(message, snapshot, _TOO_OLD if is_too_old else message.failure))
    return classified


def classify_parked_rows(
    window: Sequence[Decoded], snapshot: InboxSnapshot, pruned_until: datetime | None
) -> list[Classified]:
    """Classify parked rows that were due when they were read, before the transaction had its locks."""
    classified: list[Classified] = []
    fingerprints = {id: entry.fingerprint for id, entry in snapshot.entries.items()}
    reidentified_keys: set[str] = set()
    for message in window:
        row = message.record
        assert isinstance(row, Parked)
        if row.id not in snapshot.runnable_attempts:
            classified.append(Stale(message))
        elif isinstance(message, IgnoredRecord):
            classified.append(Skipped(message))
        elif isinstance(message, ReidentifiedRecord):
            reidentified_keys.add(row.lane)
            if message.id in fingerprints:
                classified.append(_compare_payload(message, fingerprints[message.id]))
            else:
                fingerprints[message.id] = message.fingerprint
                is_too_old = pruned_until is not None and _is_too_old(message, snapshot, pruned_until)
                classified.append(Reidentified(message, _TOO_OLD if is_too_old else message.failure))
        elif row.lane in reidentified_keys:
            classified.append(Stale(message))
        else:
            attempt = replace(message, attempt=snapshot.runnable_attempts[row.id] + 1)
            failure = _TOO_OLD if row.cause == TOO_OLD else message.failure
            classified.append(_classify_unsettled(attempt, snapshot, failure))
    return classified


def _classify_unsettled(message: DecodedMessage, snapshot: InboxSnapshot, failure: Failure | None) -> New | Restored:
    if snapshot.published_replies and any(map(is_refusal, replies := snapshot.published_replies.get(message.id, ()))):
        return Restored(message, replies)
    return New(message, failure)


def _compare_payload(message: DecodedMessage, first_fingerprint: bytes) -> Duplicate | Conflicting:
    return Duplicate(message) if same_payload(first_fingerprint, message.fingerprint) else Conflicting(message)


def _find_exclusion(
    message: DecodedMessage, snapshot: InboxSnapshot, handled_below: Mapping[tuple[str, int], int]
) -> Classified | None:
    """Return why a message that the inbox lacks must not be applied, if there is a reason."""
    if message.id in snapshot.dismissed_ids:
        return Duplicate(message)
    if (message.id, message.fingerprint[-16:]) in snapshot.rejected_payloads:
        return Conflicting(message)
    record = message.record
    if record.offset < handled_below.get((record.topic, record.partition), 0):
        return Expired(message)
    return None


def _is_too_old(message: DecodedMessage, snapshot: InboxSnapshot, pruned_until: datetime) -> bool:
    """Return whether the message may be a resend of one whose identity was pruned."""
    sent_at = message.find_sent_at()
    if (pruned_sent_at := snapshot.pruned_sent_at.get(message.id)) is not None:
        return sent_at is None or sent_at <= pruned_sent_at
    return sent_at is not None and sent_at <= pruned_until
