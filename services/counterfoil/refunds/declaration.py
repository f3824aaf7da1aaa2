"""What may be proposed, and what the policy sees of it."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from counterfoil.consumers.effects import Effect, Terms
from counterfoil.contracts import AmountMinor, Currency, currencies
from counterfoil.gateway import Facts, action
from counterfoil.refunds.amounts import stripe_amount


class Refund(Effect, type="stripe.refund", key="charge", replies="stripe.refund.receipts"):
    model_config = ConfigDict(extra="forbid")
    terms = Terms(remembers_key=timedelta(hours=24))

    # Never a PaymentIntent's id as well: with two names, one payment would have two budgets.
    charge: Annotated[str, StringConstraints(strict=True, pattern=r"^(ch|py)_[A-Za-z0-9]{1,250}$")]
    amount_minor: AmountMinor
    currency: Currency
    # Omitted when None, so that a refund stored without this field keeps its fingerprint.
    reverse_transfer: Annotated[bool | None, Field(strict=True, exclude_if=lambda value: value is None)] = None

    @model_validator(mode="after")
    def _stripe_can_count_it(self) -> Self:
        # One whose currency has since been withdrawn must stay readable, to be looked up.
        if self.currency in currencies():
            stripe_amount(self.amount_minor, self.currency)
        return self


def _facts(params: Refund) -> Facts:
    labels = (
        None if params.reverse_transfer is None else {"transfer": "reversed" if params.reverse_transfer else "kept"}
    )
    return Facts(account=params.charge, amount_minor=params.amount_minor, currency=params.currency, labels=labels)


@action(group="refunds", facts=_facts)
def refund(params: Refund) -> Refund:
    """Refund all or part of a Stripe charge, in the charge's own currency.

    The amount is a whole number of ISO 4217 minor units: 2500 is 25.00 EUR. For a PaymentIntent, give its
    latest_charge. A Connect charge with a transfer needs reverse_transfer: true takes the money back from the connected
    account, and false pays the refund from the platform's balance. Omit it for any other charge.
    """
    return params
