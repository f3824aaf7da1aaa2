"""An amount as people write it. It counts only if it can be read in one way."""

import re
from functools import lru_cache

from counterfoil.bulk.faults import Fault, quoted
from counterfoil.bulk.table import NumberCell
from counterfoil.bulk.workbook import SIGNIFICANT_DIGITS
from counterfoil.contracts import ContractError, currencies, to_minor

_DOLLARS = "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP UYU"
_CURRENCIES_OF = {
    "€": "EUR",
    "£": "GBP",
    "¥": "JPY CNY",
    "\N{FULLWIDTH YEN SIGN}": "JPY CNY",
    "₹": "INR",
    "₩": "KRW",
    "₪": "ILS",
    "₺": "TRY",
    "₴": "UAH",
    "₦": "NGN",
    "₱": "PHP",
    "฿": "THB",
    "₫": "VND",
    "$": _DOLLARS,
    "US$": "USD",
    "C$": "CAD",
    "CA$": "CAD",
    "A$": "AUD",
    "AU$": "AUD",
    "R$": "BRL",
    "KR": "SEK NOK DKK ISK",
    "KR.": "DKK ISK",
    "FR.": "CHF",
    "ZŁ": "PLN",
    "KČ": "CZK",
    "FT": "HUF",
    "R": "ZAR",
}
_LONGEST_CHARS = 64

_one_spelling = str.maketrans("\u00a0\u202f\u2009\u2019\u02bc", "   ''")
_is_negative = re.compile(r"[^0-9]*[-(\u2212\u2013].*|.*[0-9][^0-9,.]*[-\u2212][^0-9]*").fullmatch
_has_exponent = re.compile(r"[0-9][Ee][-+]?[0-9]").search
_parts = re.compile(r"\+? ?([^0-9]*?) ?([.,]?[0-9](?:.*[0-9])?) ?([^0-9]*)").fullmatch
# An accounting format shows zero as a dash.
_is_dash = re.compile(r"[^0-9]{0,4}[-\u2013\u2014][^0-9]{0,4}").fullmatch
# "12,-" and "12.-" are whole amounts.
_match_dash_fraction = re.compile(r"([.,])[-\u2013\u2014]{1,2} ?([^-]*)").fullmatch
_CREDIT_SUFFIX = re.compile(r"(?i)(?:^| )CR\.?$")
_has_debit_suffix = re.compile(r"(?i)[0-9 ]D[RB]\.?$").search
# The tokens of a number format: a currency, a colour or condition, quoted text, an escaped character, padding.
_FORMAT_TOKEN = re.compile(r'\[\$([^]-]*)[^]]*\]|\[[^]]*\]|"([^"]*)"|\\(.)|[_*].|General|(.)', re.IGNORECASE)
_has_scaling_comma = re.compile(r"[0#?],+(?![0#?,])").search


def _grammar(point: str, group: str) -> re.Pattern[str]:
    thousands = rf"[1-9][0-9]{{0,2}}(?P<mark>[{group} '])[0-9]{{3}}(?:(?P=mark)[0-9]{{3}})*"
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if group == "," else ""
    return re.compile(rf"(?P<whole>[0-9]*|{thousands}{lakhs})(?:[{point}](?P<fraction>[0-9]+))?")


_GRAMMARS = {"point": _grammar(".", ","), "comma": _grammar(",", ".")}


def read_currency(cell: str) -> str:
    if (code := cell.upper()) not in currencies():
        raise Fault(f"currency {quoted(cell)} is not an ISO 4217 code in use: write one such as EUR or USD")
    return code


def is_number(text: str) -> bool:
    """Return whether `text` is digits and separators that some locale writes as a number."""
    return any(grammar.fullmatch(text.translate(_one_spelling)) for grammar in _GRAMMARS.values())


def read_amount(cell: str, currency: str, decimal: str | None) -> int:
    """Return `cell` in minor units. `decimal` is "point" or "comma", if the user said which a text cell has."""
    amount = f"amount {quoted(cell)}"
    if isinstance(cell, NumberCell):
        number = _read_number_cell(amount, cell, currency)
    else:
        number = _read_text_cell(amount, " ".join(cell.translate(_one_spelling).split()), currency, decimal)
    try:
        # An accounting format shows two decimals even for a currency that has none.
        amount_minor = to_minor(number.removesuffix(".00"), currency)
    except ContractError as error:
        hint = ". The cell may show fewer decimals than it holds: use ROUND" if isinstance(cell, NumberCell) else ""
        raise Fault(f"{amount} cannot be paid as it is: {error}{hint}") from None
    if not amount_minor:
        raise Fault(f"{amount} is zero: delete the row, or give its amount")
    if isinstance(cell, NumberCell) and amount_minor >= 10**SIGNIFICANT_DIGITS:
        raise Fault(f"{amount} may have lost digits, since a numeric cell keeps {SIGNIFICANT_DIGITS}: enter it as text")
    return amount_minor


def _read_number_cell(amount: str, cell: NumberCell, currency: str) -> str:
    if cell.startswith("-"):
        raise Fault(f"{amount} is negative: a credit only adds money")
    if not _is_faithful_format(cell.number_format, currency):
        raise Fault(
            f"{amount} has the number format {quoted(cell.number_format)}, which does not show it as an amount in"
            f" {currency}: check the value, and format the column as a number"
        )
    return cell


@lru_cache(maxsize=256)
def _is_faithful_format(number_format: str, currency: str) -> bool:
    """Return whether `number_format` shows a positive number unscaled, and with no sign or foreign symbol."""
    literals = placeholders = ""
    for bracketed, in_quotes, escaped, bare in _FORMAT_TOKEN.findall(number_format):
        if bare == ";":
            break
        if bare and bare in "0#?.,@":
            placeholders += bare
            literals += " "
        else:
            literals += bracketed + in_quotes + escaped + bare
    # The apostrophe and the comma are literal group separators. E+ is scientific notation, which keeps the value.
    shown_text = _CREDIT_SUFFIX.sub("", literals.translate(_one_spelling).strip())
    symbols = shown_text.replace("'", " ").replace(",", " ").split()
    return not _has_scaling_comma(placeholders) and all(
        symbol in ("+", "E+") or _is_symbol_of(symbol, currency) for symbol in symbols
    )


def _read_text_cell(amount: str, text: str, currency: str, decimal: str | None) -> str:
    if text.startswith("="):
        raise Fault(f"{amount} is a formula with no stored result: paste its value instead")
    if text.startswith(("#", "Err:")):
        raise Fault(f"{amount} is a spreadsheet error, not a number: correct the cell")
    if _is_dash(text):
        return "0"
    parts = _parts(text) if len(text) <= _LONGEST_CHARS else None
    if parts is None:
        raise Fault(f"{amount} is not a number: write it like 1234.50")
    before, number, after = parts.groups()
    if dash_fraction := _match_dash_fraction(after):
        number, after = f"{number}{dash_fraction[1]}00", dash_fraction[2]
    if _is_negative(before + number + after) or _has_debit_suffix(text):
        raise Fault(f"{amount} is negative: a credit only adds money")
    if _has_exponent(text):
        raise Fault(f"{amount} may have lost digits: format the column as a number, and save again")
    # The point of "kr.50" may end the abbreviation.
    if before[-1:].isalpha() and number[0] in ".," and (digits := number[1:]).isdigit():
        raise Fault(f"{amount} is ambiguous: it could be {digits} or 0.{digits}. Write only the number")
    for symbol in filter(None, (before, _CREDIT_SUFFIX.sub("", after))):
        if not _is_symbol_of(symbol, currency):
            raise Fault(f"{amount} has {quoted(symbol)}, which does not stand for {currency}: write only the number")
    return _only_reading(amount, number, decimal)


def _is_symbol_of(symbol: str, currency: str) -> bool:
    return symbol.upper() == currency or currency in _CURRENCIES_OF.get(symbol.upper(), "").split()


def _only_reading(amount: str, number: str, decimal: str | None) -> str:
    grammars = [_GRAMMARS[decimal]] if decimal else _GRAMMARS.values()
    readings = {_plain(found) for grammar in grammars if (found := grammar.fullmatch(number))}
    if len(readings) > 1:
        raise Fault(
            f"{amount} is ambiguous: it could be {' or '.join(sorted(readings, key=len))}."
            " Give --decimal point or --decimal comma to say which mark starts the decimals"
        )
    if not readings:
        example = "1234,50" if decimal == "comma" else "1234.50"
        kind = f"a number with a decimal {decimal}" if decimal else "a number"
        raise Fault(f"{amount} is not {kind}: write it like {example}")
    return readings.pop()


def _plain(number: re.Match[str]) -> str:
    whole = "".join(filter(str.isdigit, number["whole"])) or "0"
    return f"{whole}.{number['fraction']}" if number["fraction"] else whole
