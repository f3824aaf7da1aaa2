"""Sends credits in batches, and follows them to their outcomes. Only the gateway remembers what was sent."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import partial

import msgspec

from counterfoil.bulk.checking import Credit
from counterfoil.bulk.gateway_checks import GatewayReport, check_against_gateway
from counterfoil.client import Accepted, Failed, Gateway, Intent, TurnedDown, open_gateway, retry_request
from counterfoil.contracts import CounterfoilError
from counterfoil.system.web.intents import MAX_PAGE
from counterfoil.system.web.shapes import MAX_BATCH

# For the batch in flight to be answered, so that an interruption seldom leaves rows unknown.
_GRACE_S = 3
# Short, so that one stuck credit does not hide the outcomes of the rest.
_LONG_POLL_S = 1


class Outcome(msgspec.Struct, frozen=True, gc=False):
    status: str
    """An intent's status, or `conflict`, `not_sent` or `unknown`."""
    reason: str = ""
    intent: str = ""
    repeat: bool = False
    """The gateway had this credit already."""
    paid_earlier_on: date | None = None
    """The UTC date of the payment, if the credit was fulfilled before this run started."""


_NOT_SENT = Outcome("not_sent", "this run stopped before this row; an earlier run may have sent it")
_UNKNOWN = Outcome("unknown", "sent with no answer, so it may be paid: import the same file again to find out")


class Run:
    """`outcomes` holds one for each credit, and is true at every moment."""

    def __init__(self, credits: Sequence[Credit]) -> None:
        self.credits = credits
        self.outcomes = [_NOT_SENT] * len(credits)
        self.stopped_by: str | None = None
        self.gateway_report = GatewayReport()
        self.answered = 0
        self._pending: dict[str, int] = {}

    @property
    def settled(self) -> int:
        return self.answered - len(self._pending)

    def statuses(self) -> Counter[str]:
        return Counter(outcome.status for outcome in self.outcomes)

    async def carry_out(self, wait_s: float, stop: asyncio.Event) -> None:
        """Ends early, and says why in `stopped_by`, if `stop` is set or the gateway fails.

        Sends nothing if `gateway_report` has a fault.
        """
        work = asyncio.create_task(self._work(wait_s, stop))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait((work, stopping), return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if stop.is_set():
            self.stopped_by = "interrupted"
        with suppress(TimeoutError):
            await asyncio.wait_for(work, _GRACE_S)

    async def _work(self, wait_s: float, stop: asyncio.Event) -> None:
        try:
            async with open_gateway() as gateway:
                self.gateway_report = await check_against_gateway(gateway, self.credits)
                if self.gateway_report.faults:
                    return
                while self.answered < len(self.credits) and not stop.is_set():
                    await self._send_batch(gateway)
                deadline = time.monotonic() + wait_s
                while self._pending and time.monotonic() < deadline and not stop.is_set():
                    await self._look_up_pending(gateway, deadline)
        except CounterfoilError as error:
            self.stopped_by = str(error)

    async def _send_batch(self, gateway: Gateway) -> None:
        batch = slice(self.answered, self.answered + MAX_BATCH)
        proposals = [_proposal(credit) for credit in self.credits[batch]]

        async def attempt() -> list[Accepted | Failed]:
            before = self.outcomes[batch]
            self.outcomes[batch] = [_UNKNOWN] * len(proposals)
            try:
                return await gateway.propose_batch(proposals)
            except TurnedDown:
                # This attempt did nothing, which says nothing of an earlier one that had no answer.
                self.outcomes[batch] = before
                raise

        self.outcomes[batch] = outcomes = [
            _add_payment_date(_of_result(result), self.gateway_report.payment_dates.get(credit.key))
            for credit, result in zip(self.credits[batch], await retry_request(attempt), strict=True)
        ]
        pending = {each.intent: at for at, each in enumerate(outcomes, batch.start) if each.status == "pending"}
        # The gateway stores a batch in the order of its ids. Any other order would only cost more pages later.
        self._pending.update(sorted(pending.items()))
        self.answered += len(outcomes)

    async def _look_up_pending(self, gateway: Gateway, deadline: float) -> None:
        """By pages, newest first. Proposing again would be simpler, but writes an audit row for each credit."""
        unseen = dict(self._pending)
        while unseen:
            id, _ = unseen.popitem()
            wait_s = min(max(deadline - time.monotonic(), 0), _LONG_POLL_S)
            intents = [await retry_request(partial(gateway.intent, id, round(wait_s, 3)))]
            if unseen:
                intents += await retry_request(partial(gateway.intents_before, id, min(len(unseen), MAX_PAGE)))
            for intent in intents:
                unseen.pop(intent.id, None)
                if intent.status != "pending" and (at := self._pending.pop(intent.id, None)) is not None:
                    self.outcomes[at] = _of_intent(intent, self.outcomes[at].repeat)


def _add_payment_date(outcome: Outcome, payment_date: date | None) -> Outcome:
    # A conflict's key was paid too, but with other values than this row's.
    if payment_date is None or outcome.status != "fulfilled":
        return outcome
    reason = f"paid earlier, on {payment_date}, and not by this run"
    return msgspec.structs.replace(outcome, reason=reason, paid_earlier_on=payment_date)


def _proposal(credit: Credit) -> dict[str, object]:
    params = {"account": credit.account, "amount_minor": credit.amount_minor, "currency": credit.currency}
    return {"key": credit.key, "action": "credit", "params": params}


def _of_result(result: Accepted | Failed) -> Outcome:
    if isinstance(result, Accepted):
        return _of_intent(result.intent, result.replayed)
    problem = result.problem
    # The rest, such as a kill switch, decide nothing and leave the key free.
    status = {"denied": "denied", "key_reused": "conflict"}.get(problem.code, "not_sent")
    return Outcome(status, problem.detail, problem.intent or "")


def _of_intent(intent: Intent, repeat: bool) -> Outcome:
    status, reason = intent.status, None
    if status == "refused" and intent.receipt:
        reason = intent.receipt.get("reason")
        # The ledger had the key from elsewhere, so a new key could pay twice.
        status = "conflict" if intent.receipt.get("code") == "conflict" else status
    elif status not in ("fulfilled", "pending"):
        reason = intent.decision.reason
    return Outcome(status, reason or "", intent.id, repeat)
