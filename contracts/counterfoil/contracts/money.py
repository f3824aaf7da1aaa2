"""Amounts are whole minor units, and a currency is an ISO 4217 code."""

import re
from collections.abc import Collection
from functools import cache
from typing import Annotated

from pydantic import AfterValidator, Field, StringConstraints, ValidationInfo

from counterfoil.contracts.codec import FROM_THE_WIRE
from counterfoil.contracts.errors import ContractError

MAX_MINOR = 2**63 - 1

_DECIMAL = re.compile(r"([0-9]{1,30})(?:\.([0-9]+))?")


@cache
def _exponents() -> dict[str, int]:
    # Imported late: the package parses the whole ISO table, and most processes never ask.
    import iso4217

    return {entry.code: entry.exponent for entry in iso4217.Currency if entry.exponent is not None}


def _in_use(code: str, info: ValidationInfo) -> str:
    # What was sent while a currency existed must stay readable after it is withdrawn.
    if info.context is not FROM_THE_WIRE and code not in _exponents():
        raise ValueError(f"{code} is not an ISO 4217 currency in use")
    return code


AmountMinor = Annotated[int, Field(strict=True, gt=0, le=MAX_MINOR)]
"""A positive number of minor units. `25.0`, `"2500"` and `true` are errors, never guesses."""

CurrencyCode = Annotated[str, StringConstraints(strict=True, pattern=r"^[A-Z]{3}$")]
"""Three capitals, for echoing a currency that may since have been withdrawn."""

Currency = Annotated[CurrencyCode, AfterValidator(_in_use)]
"""A currency that is in use when the message is made."""


def format_money(amount_minor: int, currency: str) -> str:
    """`format_money(2500, "EUR")` is `"25.00 EUR"`."""
    exponent = _exponents().get(currency)
    if exponent is None:
        return f"{amount_minor:,} minor units of {currency}"
    whole, fraction = divmod(abs(amount_minor), 10**exponent)
    decimals = f".{fraction:0{exponent}}" if exponent else ""
    return f"{'-' if amount_minor < 0 else ''}{whole:,}{decimals} {currency}"


def currencies() -> Collection[str]:
    """The codes in use."""
    return _exponents().keys()


def to_minor(decimal_text: str, currency: str) -> int:
    """`to_minor("25.5", "EUR")` is 2550. Signs, separators and anything to round raise `ContractError`. Zero is 0."""
    exponent = _exponents().get(currency)
    if exponent is None:
        hint = f"; write {currency.upper()}" if currency.upper() in _exponents() else ""
        raise ContractError(f"{currency!r:.40} is not an ISO 4217 currency in use{hint}")
    if not (number := _DECIMAL.fullmatch(decimal_text)):
        raise ContractError(
            f"{decimal_text!r:.40} is not an amount: only digits and a decimal point, with no sign, comma or space"
        )
    whole, fraction = number.groups("")
    # Even zeros are refused: 1.000 is a thousand in much of the world.
    if len(fraction) > exponent:
        raise ContractError(f"{decimal_text!r:.40} has too many decimals: {currency} has {exponent or 'none'}")
    amount_minor = int(whole + fraction.ljust(exponent, "0"))
    if amount_minor > MAX_MINOR:
        raise ContractError(f"{decimal_text!r:.40} is over the largest amount, {format_money(MAX_MINOR, currency)}")
    return amount_minor


def parse_money(text: str) -> tuple[int, str]:
    """`parse_money("500.00 EUR")` is `(50000, "EUR")`. The number is read by `to_minor`."""
    match text.rsplit(maxsplit=1):
        case [number, currency] if currency.isalpha():
            return to_minor(number.lstrip(), currency), currency
    raise ContractError(f"{text!r:.40} is not a number, a space and a currency code")
