"""Reads a whole file into credits, or into the list of what is wrong with it. Nothing is sent."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import msgspec

from counterfoil.bulk.amounts import read_amount, read_currency
from counterfoil.bulk.debits import DebitDetector
from counterfoil.bulk.faults import Fault, FaultList, quoted
from counterfoil.bulk.layout import check_shape, check_title
from counterfoil.bulk.names import read_account, read_key
from counterfoil.bulk.sheet import Cells, Sheet, open_sheet
from counterfoil.bulk.table import Row
from counterfoil.contracts import format_money
from counterfoil.gateway.key_lookup import normalize_key

MAX_CREDITS = 100_000
# For titles and totals.
_SPARE_ROWS = 10_000
_TOO_MANY = f"the file is over the limit of {MAX_CREDITS:,} credits: split it"

_is_total = re.compile(r"(?i)(?:grand |sub[- ]?)?(?:totals?|sum|summe|gesamt)(?: \(?[a-z]{3}\)?)?:?").fullmatch


class Credit(msgspec.Struct, frozen=True, gc=False):
    row: int
    key: str
    account: str
    amount_minor: int
    currency: str


@dataclass(slots=True)
class Checked(FaultList):
    """With any fault, it has no credits."""

    credits: list[Credit] = field(default_factory=list)
    skipped_rows: list[int] = field(default_factory=list)
    """Titles, and totals that agree."""
    ignored_columns: list[str] = field(default_factory=list)
    ignored_sheets: list[str] = field(default_factory=list)
    delimiter: str | None = ","
    """None for a workbook."""

    def totals(self) -> list[tuple[str, int, int]]:
        """Each currency, its number of credits, and their sum in minor units."""
        counts, sums = Counter[str](), Counter[str]()
        for credit in self.credits:
            counts[credit.currency] += 1
            sums[credit.currency] += credit.amount_minor
        return [(currency, counts[currency], sums[currency]) for currency in sorted(counts)]


def check_file(
    path: Path, *, encoding: str = "utf-8-sig", decimal: str | None = None, sheet_name: str | None = None
) -> Checked:
    checker = _Checker(decimal)
    with checker.noting(None):
        checker.read(open_sheet(path, encoding, sheet_name))
    if checker.checked.faults:
        checker.checked.credits.clear()
    return checker.checked


class _Checker:
    def __init__(self, decimal: str | None) -> None:
        self.checked = Checked()
        self._decimal = decimal
        self._first_uses: dict[str, tuple[int, str]] = {}
        self._sums = Counter[str]()
        self._sums_since_total = Counter[str]()

    @contextmanager
    def noting(self, row: int | None) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self.checked.add_fault(str(fault), fault.row or row)

    def read(self, sheet: Sheet) -> None:
        checked = self.checked
        checked.delimiter, checked.ignored_columns = sheet.delimiter, sheet.ignored_columns()
        checked.ignored_sheets = sheet.ignored_sheets
        rows = list(islice(sheet.rows(), MAX_CREDITS + _SPARE_ROWS + 1))
        if len(rows) > MAX_CREDITS + _SPARE_ROWS:
            raise Fault(_TOO_MANY)
        debit_detector = DebitDetector(sheet)
        # Popping frees each row once it is checked.
        rows.reverse()
        while rows:
            row = rows.pop()
            with self.noting(row.number):
                self._read_row(sheet, row, debit_detector)
        for fault in debit_detector.find_paired_debits():
            checked.add_fault(str(fault), fault.row)
        if len(checked.credits) > MAX_CREDITS:
            raise Fault(_TOO_MANY)
        if not checked.credits and not checked.faults:
            raise Fault("there are no credits under the header", sheet.header_row)

    def _read_row(self, sheet: Sheet, source_row: Row, debit_detector: DebitDetector) -> None:
        number, row = source_row.number, source_row.cells
        if number < sheet.header_row:
            check_title(sheet, row)
            self.checked.skipped_rows.append(number)
            return
        if source_row.is_hidden:
            raise Fault("the row is hidden or filtered out: show it to pay it, or delete it")
        check_shape(sheet, source_row)
        cells = sheet.cells(row)
        if not (cells.key and cells.account) and any(map(_is_total, row)):
            self._check_total(cells)
            self.checked.skipped_rows.append(number)
            return
        debit_detector.check_row(source_row)
        if missing := [name for name, cell in zip(cells._fields, cells, strict=True) if not cell]:
            start = quoted(next(filter(None, row)))
            raise Fault(f"the row with {start} has no {', '.join(missing)}: fill it in, or delete the row")
        self._read_credit(number, cells)

    def _read_credit(self, number: int, cells: Cells) -> None:
        key = account = None
        with self.noting(number):
            key = read_key(cells.key)
            if _is_total(key):
                raise Fault(f"key {quoted(key)} looks like a total: delete the row")
            self._check_unique_key(number, key)
        with self.noting(number):
            account = read_account(cells.account)
        currency = read_currency(cells.currency)
        amount_minor = read_amount(cells.amount, currency, self._decimal)
        if _is_total(cells.account) and amount_minor == self._sums[currency]:
            raise Fault(f"account {quoted(cells.account)} looks like a total: delete the row")
        if key and account:
            self.checked.credits.append(Credit(number, key, account, amount_minor, currency))
            self._sums[currency] += amount_minor
            self._sums_since_total[currency] += amount_minor

    def _check_unique_key(self, number: int, key: str) -> None:
        first_number, first_key = self._first_uses.setdefault(normalize_key(key), (number, key))
        if first_key != key:
            problem = f"differs only by zeros or letter case from {quoted(first_key)} in row {first_number}"
        elif first_number != number:
            problem = f"is also in row {first_number}"
        else:
            return
        raise Fault(f"key {quoted(key)} {problem}: delete one, or give each credit its own key")

    def _check_total(self, cells: Cells) -> None:
        """Only its sum shows that it is a total, and not a credit to someone called Total that lacks its key."""
        # A row that could not be read is missing from the sums.
        if self.checked.faults:
            return
        if not cells.currency and len(self._sums) != 1:
            raise Fault(f"the total {quoted(cells.amount)} is not of one currency: delete the row")
        currency = read_currency(cells.currency or next(iter(self._sums)))
        subtotal = self._sums_since_total.pop(currency, 0)
        if read_amount(cells.amount, currency, self._decimal) not in (self._sums[currency], subtotal):
            raise Fault(
                f"the total {quoted(cells.amount)} is not the sum of the credits above it,"
                f" {format_money(self._sums[currency], currency)}: look for a missing row, or delete the total"
            )
