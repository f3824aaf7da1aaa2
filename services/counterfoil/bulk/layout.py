"""Detects errors in a row's shape that would silently drop a credit or change its amount."""

import re

from counterfoil.bulk.amounts import is_number
from counterfoil.bulk.faults import Fault, quoted
from counterfoil.bulk.sheet import Sheet
from counterfoil.bulk.table import Row
from counterfoil.contracts import currencies

_match_number_start = re.compile(r"[^0-9]*?([0-9][0-9.\s'\u2019]*)").fullmatch
_match_number_end = re.compile(r"([0-9]+)([.,][0-9]+)?[^0-9]*").fullmatch
_GROUP_DIGITS = 3


def check_title(sheet: Sheet, row: list[str]) -> None:
    """Sorting a whole sheet moves its header down among the credits."""
    if _is_credit(sheet, row):
        key = quoted(sheet.cells(row).key)
        raise Fault(f"key {key} is above the header in row {sheet.header_row}: move the header up")


def check_shape(sheet: Sheet, row: Row) -> None:
    """Raise `Fault` if a delimiter or a quote may have moved the cell boundaries of a CSV `row`."""
    delimiter, cells = sheet.delimiter, row.cells
    if delimiter is None:
        return
    if delimiter in ",. '":
        _check_split_numbers(sheet, row, delimiter)
    if extra := next(filter(None, cells[len(sheet.header) :]), None):
        raise Fault(f"{quoted(extra)} is past the last column: give it a header, or quote the cell it is part of")
    for cell in (cell for cell in cells if delimiter in cell):
        if any(_is_credit(sheet, line.split(delimiter)) for line in cell.splitlines()):
            raise Fault(f'the cell {quoted(cell)} has swallowed the rows under it: remove the stray "')


def _check_split_numbers(sheet: Sheet, row: Row, delimiter: str) -> None:
    cells, amount_index, currency_index = row.cells, sheet.positions["amount"], sheet.positions["currency"]
    if amount_index + 1 >= len(cells) or not any(map(str.isdigit, cells[amount_index + 1])):
        return
    fits_header = len(cells) == len(sheet.header) and bool(sheet.header[amount_index + 1])
    # A split number to the left moves the amount into the next cell. Left of the currency, it also moves the
    # currency, which is reported.
    first_index = currency_index + 1 if currency_index < amount_index else amount_index
    for index in range(amount_index, first_index - 1, -1):
        left, right = cells[index : index + 2]
        if not _may_be_one_number(left, delimiter, right, fits_header):
            continue
        # Absent if either cell is quoted.
        if re.search(rf"{re.escape(left)}\s*{re.escape(delimiter)}\s*{re.escape(right)}", row.source_text):
            raise Fault(
                f"{quoted(left + delimiter + right)} may be one amount that the delimiter split: put the whole amount"
                " in double quotes, or import the .xlsx workbook"
            )


def _may_be_one_number(left: str, delimiter: str, right: str, fits_header: bool) -> bool:
    start, end = _match_number_start(left), _match_number_end(right)
    if not (start and end):
        return False
    digits, fraction = end.groups("")
    if not fits_header:
        return True
    # A database pads decimals with zeros. Any other digit after the third makes the cell an id or a year.
    is_group_or_fraction = len(digits.rstrip("0")) <= _GROUP_DIGITS
    return is_group_or_fraction and is_number(start[1] + delimiter + digits + fraction)


def _is_credit(sheet: Sheet, row: list[str]) -> bool:
    cells = sheet.cells(row)
    return all(cells) and cells.currency.strip().upper() in currencies() and any(map(str.isdigit, cells.amount))
