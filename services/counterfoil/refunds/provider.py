"""Creates and looks up refunds, and maps Stripe's responses to outcomes."""

import asyncio
import re

import stripe

from counterfoil.consumers import Refused
from counterfoil.consumers.effects import Applied, Attempt, Failed, Indeterminate, Mismatch, NotSent, Pending, Provider
from counterfoil.contracts import ContractError
from counterfoil.refunds.accounts import Accounts, read_max_per_second
from counterfoil.refunds.amounts import stripe_amount
from counterfoil.refunds.declaration import Refund

# A bank can return a succeeded refund for up to 30 days after it posted, which is some days after it was created.
WATCH_S = 45 * 86_400
# Half of the call's deadline. Reaching the deadline itself would put a refund in doubt that was never requested.
READ_TIMEOUT_S = 15

_METADATA_NAME = "counterfoil_key"
_SECRET_KEY = re.compile(r"[sr]k_(test|live|org)_\S*")

type RefundOutcome = Applied | Pending | Failed | Mismatch

_accounts = Accounts()
stripe_refunds = Provider("stripe", max_per_second=read_max_per_second(), lifespan=_accounts.opened)


class StripeFault(Exception):
    """Stripe said neither yes nor no."""


@stripe_refunds.call
async def send_refund(refund: Refund, attempt: Attempt) -> RefundOutcome | NotSent:
    client = _accounts.of(attempt.tenant)
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            # Stripe would replay its first answer, even for a refund that has failed since. And after a restore, a
            # first attempt can be the repeat of one whose key Stripe has forgotten.
            if existing_refunds := await _list_refunds_with_key(client, refund.charge, attempt.key):
                return _get_outcome(refund, existing_refunds)
            params = _build_params(refund, await client.v1.charges.retrieve_async(refund.charge), attempt.key)
    except TimeoutError:
        return NotSent(f"the reads before the refund took more than {READ_TIMEOUT_S} s")
    except stripe.StripeError as error:
        if refusal := _refusal(error):
            raise refusal from None
        # Only reads have been sent.
        return NotSent(str(_fault(error)))
    try:
        created_refund = await client.v1.refunds.create_async(params, {"idempotency_key": attempt.key})
    except stripe.StripeError as error:
        if _is_unprocessed(error):
            return NotSent(str(_fault(error)))
        raise _refusal(error) or _fault(error) from None
    return _get_outcome(refund, [created_refund])


@stripe_refunds.look_up
async def look_up_refund(refund: Refund, attempt: Attempt) -> RefundOutcome | NotSent | Indeterminate:
    try:
        existing_refunds = await _list_refunds_with_key(_accounts.of(attempt.tenant), refund.charge, attempt.key)
    except stripe.StripeError as error:
        if _is_unprocessed(error):
            return NotSent(str(_fault(error)))
        raise _fault(error) from None
    except Refused as refusal:
        return Indeterminate(refusal.reason)
    if not existing_refunds:
        return Indeterminate("the charge lists no such refund, but a request that failed may yet take effect")
    return _get_outcome(refund, existing_refunds)


def _build_params(refund: Refund, charge: stripe.Charge, key: str) -> stripe.params.RefundCreateParams:
    """Raise `Refused` if `refund` does not fit `charge`."""
    try:
        amount = stripe_amount(refund.amount_minor, refund.currency)
    except ContractError as error:
        raise Refused(str(error), code="unsupported_currency") from None
    # The policy judged the proposal's currency, but Stripe reads the amount in the charge's.
    if (charge_currency := charge.currency.upper()) != refund.currency:
        raise Refused(f"the charge is in {charge_currency}, not {refund.currency}", code="currency_mismatch")
    _check_transfer_choice(charge, refund.reverse_transfer)
    params: stripe.params.RefundCreateParams = {
        "charge": refund.charge,
        "amount": amount,
        "metadata": {_METADATA_NAME: key},
    }
    if refund.reverse_transfer:
        params["reverse_transfer"] = True
    return params


def _check_transfer_choice(charge: stripe.Charge, reverse_transfer: bool | None) -> None:
    """By default Stripe leaves a transfer with the connected account, and the platform pays the refund."""
    if getattr(charge, "transfer", None) or getattr(charge, "transfer_data", None):
        if reverse_transfer is None:
            raise Refused(
                "the charge has a transfer to a connected account: set reverse_transfer to true to take the refund"
                " from that account, or to false to pay it from the platform's balance",
                code="transfer_choice_required",
            )
    elif reverse_transfer:
        raise Refused(
            "reverse_transfer is true, but the charge has no transfer that a refund can reverse",
            code="no_transfer_to_reverse",
        )
    elif reverse_transfer is None and getattr(charge, "transfer_group", None):
        raise Refused(
            "the charge has a transfer_group, whose transfers a refund does not reverse: set reverse_transfer to false"
            " to pay it from the platform's balance",
            code="transfer_choice_required",
        )


async def _list_refunds_with_key(client: stripe.StripeClient, charge_id: str, key: str) -> list[stripe.Refund]:
    page = await client.v1.refunds.list_async({"charge": charge_id, "limit": 100})
    return [refund async for refund in page.auto_paging_iter() if getattr(refund.metadata, _METADATA_NAME, None) == key]


def _get_outcome(refund: Refund, refunds_with_key: list[stripe.Refund]) -> RefundOutcome:
    if len(refunds_with_key) > 1:
        return Mismatch(f"several refunds have this key: {', '.join(actual.id for actual in refunds_with_key)}")
    (actual,) = refunds_with_key
    try:
        expected_amount = stripe_amount(refund.amount_minor, refund.currency)
    except ContractError:
        # The currency has been withdrawn since the proposal. Stripe's unit equals the ISO unit for nearly all.
        expected_amount = refund.amount_minor
    if actual.currency.upper() != refund.currency:
        return Mismatch(f"refund {actual.id} has this key and another currency")
    if actual.amount != expected_amount:
        return Mismatch(f"refund {actual.id} has this key and another amount")
    match actual.status:
        case "succeeded":
            return Applied({"refund": actual.id, "status": actual.status}, watch_s=WATCH_S)
        case "pending" | "requires_action":
            return Pending(f"refund {actual.id} has the status {actual.status}")
        case "failed" | "canceled":
            reason = getattr(actual, "failure_reason", None) or "no reason given"
            return Failed(f"refund {actual.id} is {actual.status}: {reason}", code=f"refund_{actual.status}")
    raise StripeFault(f"refund {actual.id} has the unfamiliar status {actual.status}")


def _is_unprocessed(error: stripe.StripeError) -> bool:
    """Whether Stripe rejected the request before executing it, or no connection was made."""
    rejected = isinstance(error, stripe.RateLimitError | stripe.AuthenticationError | stripe.PermissionError)
    # By name, since the client uses httpx2 or httpx, whichever is installed.
    return rejected or type(error.__cause__).__name__ == "ConnectError"


def _refusal(error: stripe.StripeError) -> Refused | None:
    """The client gives other classes to 401, 403, 409, 429, 5xx, idempotency errors and lost connections."""
    if not isinstance(error, stripe.InvalidRequestError | stripe.CardError):
        return None
    kind = getattr(error.error, "type", None)
    should_retry = (error.headers or {}).get("stripe-should-retry") == "true"
    if kind not in ("invalid_request_error", "card_error") or should_retry:
        return None
    return Refused(_SECRET_KEY.sub("[key]", error.user_message or kind), code=error.code or kind)


def _fault(error: stripe.StripeError) -> StripeFault:
    """Without Stripe's message, which can quote a key or a whole answer."""
    facts = (type(error).__name__, error.http_status, getattr(error.error, "code", None), error.request_id)
    return StripeFault(", ".join(str(fact) for fact in facts if fact))
