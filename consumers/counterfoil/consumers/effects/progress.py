"""An effect's state machine. No I/O: each move changes the state and notes its stages."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal
from uuid import UUID

import msgspec
from pydantic import BaseModel
from pydantic_core import to_json

from counterfoil.consumers.effects.outcomes import (
    MAX_RETRY_AFTER_S,
    Applied,
    Failed,
    Indeterminate,
    Mismatch,
    NotApplied,
    NotSent,
    Outcome,
    Pending,
    Result,
    Unknown,
)
from counterfoil.consumers.errors import Refused
from counterfoil.contracts.notices import notice_data, receipt_data
from counterfoil.runtime import redact_text
from counterfoil.runtime.backoff import backoff_s
from counterfoil.runtime.database import storable

State = Literal["scheduled", "dispatching", "unknown", "reconciling", "pending", "held", "succeeded", "failed"]

MAX_LOOK_UPS = 8
# After this many look-ups in a row that were not processed, each further one counts towards MAX_LOOK_UPS.
MAX_NOT_SENT_LOOK_UPS = 100
MAX_PENDING_DAYS = 60
MAX_PENDING_POLL_INTERVAL_S = 3600
MAX_RESULT_BYTES = 64 * 1024
LONGEST_WAIT_S = 300
# A key must outlast the call by this share of its life, since the provider's clock and promise are not exact.
_KEY_MARGIN = 0.1
# The first and the longest interval between look-ups, as shares of `watch_s`: an hour and a day, for 30 days.
_WATCH_INTERVAL_SHARES = 1 / 720, 1 / 30


class Withheld(msgspec.Struct, frozen=True):
    """An overseer's no."""

    code: str
    reason: str
    final: bool


class Note(msgspec.Struct, gc=False):
    stage: str
    attempt: int
    detail: str | None


class LoggedEvent(msgspec.Struct, gc=False, omit_defaults=True):
    """A send or a final outcome, as the send log and `lost_effect_events` store it."""

    effect_id: UUID
    stage: str
    """DISPATCHING or UNLOGGED for a certain or a possible send, REFUSED or DENIED, or RESOLVED as applied.

    NOT_SENT cancels the send that has the same `deadline_at`.
    """
    at: datetime
    deadline_at: datetime
    code: str | None = None
    reason: str | None = None


class Progress(msgspec.Struct, gc=False):
    """A locked row of the table, in the order of its columns. From `state` on they can change."""

    id: str
    tenant: str
    type: str
    operation: str
    data: bytes
    key: bytes | None
    replies: str | None
    deadline_s: float
    remembers_s: float
    max_sends: int
    first_retry_s: float
    overseer: str
    trace: bytes | None
    now: datetime
    state: State
    due_at: datetime
    holder: str | None
    fence: int
    sends: int
    look_ups: int
    first_sent_at: datetime | None
    deadline_at: datetime | None
    in_doubt: bool
    postponed_at: datetime | None
    code: str | None
    reason: str | None
    receipt: bytes | None
    not_sent_count: int
    accepted_at: datetime | None
    watch_s: float | None
    watch_until: datetime | None
    notes: list[Note] = []
    """This and the fields after it are not columns. They describe the current transaction."""
    not_sent_deadline_at: datetime | None = None
    """The deadline of the send that a worker reported as `NotSent`."""

    @property
    def is_polled(self) -> bool:
        """Whether it is pending or watched. It then keeps its state during a look-up, which sets `deadline_at`."""
        return self.state == "pending" or self.watch_until is not None

    @property
    def leased(self) -> bool:
        return self.state in ("dispatching", "reconciling") or (self.is_polled and self.deadline_at is not None)

    @property
    def lease_is_live(self) -> bool:
        return self.leased and self.now < self.due_at

    @property
    def was_resolved(self) -> bool:
        """Whether this transaction recorded an operator's finding."""
        return any(note.stage == "RESOLVED" for note in self.notes)

    @property
    def has_new_receipt(self) -> bool:
        """Whether this transaction recorded a success or a failure."""
        return any(note.stage in ("SUCCEEDED", "REFUSED", "DENIED") for note in self.notes)

    @property
    def has_outcome_to_log(self) -> bool:
        """Whether this transaction recorded an outcome that a look-up could not find again."""
        return self.state == "failed" or self.was_resolved or self.not_sent_deadline_at is not None

    @property
    def trace_headers(self) -> dict[str, str]:
        return msgspec.json.decode(self.trace, type=dict[str, str]) if self.trace else {}

    def extend(self, fence: int, lease_s: float) -> bool:
        if fence != self.fence or not self.lease_is_live or self.now >= (self.deadline_at or self.now):
            return False
        self.due_at = self._after(lease_s)
        return True

    def note(self, stage: str, detail: object = None) -> None:
        # Cut last: a number cut short would pass the detectors.
        told = storable(redact_text(str(detail)[:100_000]), 1000) if detail else None
        self.notes.append(Note(stage, self.sends, told))

    def claim(self, holder: str, lease_s: float) -> None:
        """Start a send or a look-up, unless the key has been forgotten while a resend was waiting."""
        if self.is_polled:
            self.look_ups += 1
        elif self.state == "unknown":
            self.state, self.look_ups = "reconciling", self.look_ups + 1
            self.note("RECONCILING")
        elif self.in_doubt and not self._key_is_honoured():
            self._hold("the provider may have forgotten the key")
            return
        else:
            self.state, self.sends, self.look_ups = "dispatching", self.sends + 1, 0
            self.first_sent_at = self.first_sent_at or self.now
            if self.sends > 1:
                self.note("ATTEMPT_CREATED")
            self.note("DISPATCHING")
        self.holder, self.fence, self.postponed_at = holder, self.fence + 1, None
        self.due_at, self.deadline_at = self._after(lease_s), self._after(self.deadline_s)

    def cancel_send(self, reason: str) -> None:
        """Undo `claim` for a send that the provider certainly did not process."""
        self.note("NOT_SENT", reason)
        self.state, self.due_at, self.sends = "scheduled", self.now, self.sends - 1
        if self.sends == 0 and not self.in_doubt:
            self.first_sent_at = self.deadline_at = None

    def recover_events(self, lost_events: Sequence[LoggedEvent]) -> None:
        """Account for events that the database lost, given oldest first.

        A failure stays final, since its refusal may have been published. Otherwise the effect must be looked up.
        """
        cancelled_deadlines = {event.deadline_at for event in lost_events if event.stage == "NOT_SENT"}
        lost_sends = [
            event
            for event in lost_events
            if event.stage == "UNLOGGED"
            or (event.stage == "DISPATCHING" and event.deadline_at not in cancelled_deadlines)
        ]
        if self.is_polled:
            # The provider has the request, so no lost send can put it in doubt.
            lost_sends, self.deadline_at = [], None
        claim_times = [send.at for send in lost_sends]
        if self.deadline_at is not None:
            claim_times.append(self.deadline_at - timedelta(seconds=self.deadline_s))
        for send in lost_sends:
            # The provider's idempotency key TTL counts from the first send, lost or not.
            self.first_sent_at = min(send.at, self.first_sent_at or send.at)
            self.deadline_at = max(send.deadline_at, self.deadline_at or send.deadline_at)
            if send.stage == "DISPATCHING":
                self.sends += 1
                self.note("RESTORED", f"the database lost a send that was claimed at {send.at.isoformat()}")
            else:
                self.note("RESTORED", f"it may have been sent since {send.at.isoformat()}: see `holds restored`")
        self.look_ups, self.postponed_at = 0, None
        failure = next((event for event in reversed(lost_events) if event.code is not None), None)
        # A failure says nothing about a send that came after it.
        if failure and all(claimed_at <= failure.at for claimed_at in claim_times):
            self.note("RESTORED", f"the database lost a failure that was recorded at {failure.at.isoformat()}")
            self._fail(str(failure.code), failure.reason or "", failure.stage)
        elif self.state != "succeeded" and any(event.stage == "RESOLVED" for event in lost_events):
            # It may have been paid by hand, which the provider would not find under its key.
            self.in_doubt = True
            self._hold("the database lost an operator's finding that it was applied")
        elif lost_sends or failure:
            self._doubt("the database lost the outcome")

    def to_logged_event(self) -> LoggedEvent:
        """Return the send or the final outcome that this transaction made."""
        if self.state == "failed":
            return LoggedEvent(UUID(self.id), self.notes[-1].stage, self.now, self.now, self.code, self.reason)
        if self.not_sent_deadline_at is not None:
            return LoggedEvent(UUID(self.id), "NOT_SENT", self.now, self.not_sent_deadline_at)
        if self.was_resolved:
            return LoggedEvent(UUID(self.id), "RESOLVED", self.now, self.now)
        assert self.state == "dispatching" and self.deadline_at is not None
        return LoggedEvent(UUID(self.id), "DISPATCHING", self.now, self.deadline_at)

    def withhold(self, withheld: Withheld) -> None:
        if not withheld.final and (self._key_is_honoured() or not self.in_doubt):
            if self.postponed_at is None:
                self.postponed_at = self.now
                self.note("POSTPONED", withheld.reason)
            waited_s = (self.now - self.postponed_at).total_seconds()
            self.due_at = self._after(min(max(waited_s / 10, 1), 60))
        elif self.in_doubt:
            self._hold(f"it may not be sent again: {withheld.reason}")
        else:
            self._fail(withheld.code, withheld.reason, "DENIED")

    def complete(self, outcome: Outcome) -> None:
        self.not_sent_count = self.not_sent_count + 1 if isinstance(outcome, NotSent) else 0
        if isinstance(outcome, Failed):
            self._fail(outcome.code, outcome.reason)
        elif self.state == "succeeded":
            self._complete_watch_look_up(outcome)
        elif isinstance(outcome, Mismatch):
            self.in_doubt = True
            self._hold(f"the provider's record differs: {outcome.reason}")
        elif isinstance(outcome, Pending):
            self._set_pending(outcome.reason)
        elif self.state == "pending":
            self._complete_pending_look_up(outcome)
        elif self.state == "dispatching":
            self._called(outcome)
        else:
            self._looked_up(outcome)

    def reclaim(self) -> None:
        self.fence += 1
        self.complete(Unknown(f"the lease of {self.holder} ran out"))

    def recheck(self) -> None:
        self.state, self.due_at, self.look_ups = "unknown", self.now, 0
        if self.accepted_at is not None:
            self.state, self.deadline_at = "pending", None
        self.note("RECHECK_REQUESTED")

    def resolve(self, applied: bool, reason: str, result: Result) -> None:
        self.note("RESOLVED", f"{'applied' if applied else 'not applied'}: {reason}")
        if applied:
            self._succeed(result)
        else:
            self._fail("not_applied", reason)

    def _called(self, outcome: Outcome) -> None:
        match outcome:
            case Applied():
                self._succeed(outcome.result, outcome.watch_s)
            case NotSent():
                self.not_sent_deadline_at = self.deadline_at
                self.cancel_send(outcome.reason)
                self.due_at = self._compute_retry_time(outcome)
            case Refused() if not self.in_doubt:
                self._fail(outcome.code, outcome.reason)
            case Refused():
                # Perhaps refused because the earlier send went through.
                self.code, self.reason = storable(outcome.code, 200), storable(outcome.reason)
                self._doubt(f"the resend was refused, which does not settle the earlier send: {outcome.reason}")
            case _:
                self._doubt(outcome.reason)

    def _doubt(self, why: str) -> None:
        # Until its deadline the call may still be on its way, and a look-up would miss it.
        self.state, self.in_doubt, self.due_at = "unknown", True, max(self.deadline_at or self.now, self.now)
        self.note("UNKNOWN", why)

    def _looked_up(self, outcome: Outcome) -> None:
        match outcome:
            case Applied():
                self.note("RECONCILED", "applied")
                self._succeed(outcome.result, outcome.watch_s)
            case NotSent() if self.not_sent_count <= MAX_NOT_SENT_LOOK_UPS:
                self.note("LOOK_UP_FAILED", outcome.reason)
                self.state, self.look_ups = "unknown", self.look_ups - 1
                self.due_at = self._compute_retry_time(outcome)
            case NotApplied():
                self.note("RECONCILED", f"confirmed not applied. {outcome.reason}".rstrip(". "))
                self.in_doubt = False
                self._resend_if_safe(outcome.reason)
            case Indeterminate():
                self.note("RECONCILED", f"indeterminate: {outcome.reason}")
                self._resend_if_safe(outcome.reason)
            case _:
                self.note("LOOK_UP_FAILED", outcome.reason)
                if self.look_ups < MAX_LOOK_UPS:
                    self.state, self.due_at = "unknown", self._after_pause(self.look_ups)
                else:
                    self._resend_if_safe(f"{self.look_ups} look-ups failed")

    def _set_pending(self, reason: str) -> None:
        if self.state != "pending":
            self.note("PENDING", reason)
        self.state, self.in_doubt, self.look_ups = "pending", False, 0
        self.code = self.reason = None
        self._schedule_pending_look_up()

    def _complete_pending_look_up(self, outcome: Outcome) -> None:
        if isinstance(outcome, Applied):
            self.note("RECONCILED", "applied")
            self._succeed(outcome.result, outcome.watch_s)
        elif isinstance(outcome, NotApplied | Indeterminate) and self.look_ups >= MAX_LOOK_UPS:
            self._hold(f"the provider accepted it, and no longer reports it: {outcome.reason}")
        else:
            # Later failures are not noted, since an outage can last for any number of look-ups.
            if self.look_ups <= MAX_LOOK_UPS:
                self.note("LOOK_UP_FAILED", outcome.reason)
            self._schedule_pending_look_up()
            if isinstance(outcome, NotSent) and self.state == "pending":
                self.due_at = max(self.due_at, self._compute_retry_time(outcome))

    def _schedule_pending_look_up(self) -> None:
        self.accepted_at, self.deadline_at = self.accepted_at or self.now, None
        age = self.now - self.accepted_at
        if age.days >= MAX_PENDING_DAYS:
            self._hold(f"it has been pending for {age.days} days")
        else:
            self.due_at = self._after(min(self.first_retry_s + age.total_seconds(), MAX_PENDING_POLL_INTERVAL_S))

    def _complete_watch_look_up(self, outcome: Outcome) -> None:
        assert self.watch_s is not None and self.watch_until is not None
        if isinstance(outcome, Pending):
            # The provider is trying again, so the period restarts.
            self.watch_until = self._after(self.watch_s)
        elif isinstance(outcome, Mismatch):
            self.note("LOOK_UP_FAILED", f"the provider's record differs: {outcome.reason}")
        if isinstance(outcome, Applied) and self.now >= self.watch_until:
            self.watch_until = None
        elif self.now >= self.watch_until + timedelta(seconds=self.watch_s):
            self.note("LOOK_UP_FAILED", "no look-up has confirmed it since watch_s ended, so it is no longer watched")
            self.watch_until = None
        self._schedule_watch_look_up()

    def _schedule_watch_look_up(self) -> None:
        assert self.watch_s is not None
        first_s, longest_s = (self.watch_s * share for share in _WATCH_INTERVAL_SHARES)
        delay_s = max(backoff_s(self.look_ups + 1, first_s, longest_s), self.first_retry_s)
        self.due_at, self.deadline_at = self._after(delay_s) if self.watch_until else self.now, None

    def _compute_retry_time(self, outcome: NotSent) -> datetime:
        return max(self._after_pause(self.not_sent_count), self._after(min(outcome.retry_after_s, MAX_RETRY_AFTER_S)))

    def _resend_if_safe(self, finding: str) -> None:
        if self.code is not None and not self.in_doubt:
            self._fail(self.code, self.reason or "")
        elif self.code is not None or (self.in_doubt and not self._key_is_honoured()):
            self._hold(f"it may have been applied: {finding}")
        elif self.sends >= self.max_sends:
            self._hold(f"it has been sent {self.sends} times, which is its limit")
        else:
            self.state, self.due_at = "scheduled", self._after_pause(self.sends)

    def _key_is_honoured(self) -> bool:
        age_s = (self.now - (self.first_sent_at or self.now)).total_seconds()
        return age_s + self.deadline_s < self.remembers_s * (1 - _KEY_MARGIN)

    def _hold(self, why: str) -> None:
        self.state, self.due_at = "held", self.now
        self.note("HELD", why)

    def _succeed(self, result: Result, watch_s: float = 0) -> None:
        self.state, self.due_at, self.in_doubt = "succeeded", self.now, False
        self.receipt = receipt_data(_written(result), self.data)
        self.note("SUCCEEDED")
        if watch_s:
            self.watch_s, self.watch_until, self.look_ups = watch_s, self._after(watch_s), 0
            self._schedule_watch_look_up()

    def _fail(self, code: str, reason: str, stage: str = "REFUSED") -> None:
        self.state, self.due_at, self.in_doubt, self.watch_until = "failed", self.now, False, None
        self.code, self.reason = storable(code, 200), storable(reason)
        self.receipt = notice_data(self.code, self.reason, self.data)
        self.note(stage, f"{code}: {reason}")

    def _after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def _after_pause(self, tries: int) -> datetime:
        return self._after(backoff_s(tries, self.first_retry_s, LONGEST_WAIT_S))


def _written(result: Result) -> bytes:
    """The provider has acted, so nothing wrong with its result may keep that from being recorded."""
    try:
        written = to_json(result if isinstance(result, BaseModel) else dict(result or {}), inf_nan_mode="strings")
    except Exception:
        written = b""
    if written.startswith(b"{") and len(written) <= MAX_RESULT_BYTES:
        return written
    return b'{"omitted":"the result was not a JSON object of at most 64 KiB"}'
