"""Keys and accounts. A key that a spreadsheet rewrote is a new key, and would pay its credit a second time."""

import re
from unicodedata import normalize

from pydantic import TypeAdapter, ValidationError

from counterfoil.bulk.dates import is_date_or_time
from counterfoil.bulk.faults import Fault, quoted
from counterfoil.bulk.table import NumberCell
from counterfoil.bulk.workbook import SIGNIFICANT_DIGITS
from counterfoil.credits import Label
from counterfoil.system.web.shapes import KEY_PATTERN

_is_key = re.compile(KEY_PATTERN).fullmatch
_as_label = TypeAdapter(Label).validate_python
# How exports keep a spreadsheet from dropping leading zeros.
_text_formula = re.compile(r'="([^"]+)"').fullmatch

# An account may well be written in groups, or like 1200.00.
_is_formatted_key = re.compile(r"[0-9]+[.,]0+|[1-9][0-9]{0,2}(?:[., '][0-9]{3})+(?:[.,]0+)?").fullmatch

_AS_TEXT = "format the column as text, and enter the values again"
# "12e45", with neither a decimal mark nor a sign, is a hexadecimal id that no spreadsheet writes.
_SCIENTIFIC_NOTATION = r"-?[0-9]{1,3}(?:[.,][0-9]* ?[Ee][-+]?| ?[Ee][-+])[0-9]{1,3}"
_DAMAGE = [
    (re.compile(pattern).fullmatch, problem)
    for pattern, problem in {
        _SCIENTIFIC_NOTATION: f"is a number that a spreadsheet shortened to scientific notation: {_AS_TEXT}",
        r"[0-9]+[.,]0|[1-9][0-9]{0,2}(?:,[0-9]{3})+": f"was formatted as a quantity: {_AS_TEXT}",
        r"#+|#N/A|#NV|#[A-Z/0]+[!?]|Err:[0-9]{3}|NULL|NaN": "stands for a missing value: enter the real one",
        r"'.*": "starts with an apostrophe, which a spreadsheet may hide or drop: remove it",
        r"=.*": "is a formula: paste its value instead",
        r"(?s).*\ufffd.*": "has lost a character to a wrong encoding: type it again",
        r"(?s).*[\u00a0\u200b\u202f\ufeff].*": "holds an invisible character or a no-break space: type it again",
    }.items()
]


def read_key(cell: str) -> str:
    if not _is_key(key := _undamaged("key", cell)):
        raise Fault(f'key {quoted(key)} is not allowed: use up to 255 printable ASCII characters, with no " first')
    if _is_formatted_key(key):
        raise Fault(f"key {quoted(key)} was formatted as a quantity: {_AS_TEXT}")
    if is_date_or_time(key):
        raise Fault(f"key {quoted(key)} was formatted as a date or a time: {_AS_TEXT}, with a prefix such as refund-")
    return key


def read_account(cell: str) -> str:
    try:
        # An accent may be stored apart from its letter, which no reader of the sheet can see.
        return _as_label(normalize("NFC", _undamaged("account", cell)))
    except ValidationError:
        raise Fault(f"account {quoted(cell)} is not allowed: use up to 255 characters on one line") from None


def _read_number_cell(column: str, cell: NumberCell) -> str:
    """Return the digits that a workbook's numeric `cell` shows, if they are certainly the digits that were entered."""
    if not cell.isdigit():
        problem = "is stored as a fraction or a negative number"
    elif len(cell) > SIGNIFICANT_DIGITS:
        problem = f"is stored as a number, which keeps only {SIGNIFICANT_DIGITS} digits"
    elif cell.number_format.lower() in ("general", "@", "#"):
        return str(cell)
    elif set(cell.number_format) == {"0"}:
        return cell.zfill(len(cell.number_format))
    else:
        problem = f"is shown differently by its number format {quoted(cell.number_format)}"
    raise Fault(f"{column} {quoted(cell)} {problem}: {_AS_TEXT}")


def _undamaged(column: str, cell: str) -> str:
    if isinstance(cell, NumberCell):
        return _read_number_cell(column, cell)
    if formula := _text_formula(cell):
        cell = formula[1]
    for shows, problem in _DAMAGE:
        if shows(cell):
            raise Fault(f"{column} {quoted(cell)} {problem}")
    return cell
