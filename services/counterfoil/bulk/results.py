"""The result file: one row for each credit, safe to open in a spreadsheet."""

import csv
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell, WriteOnlyCell

from counterfoil.bulk.faults import Fault
from counterfoil.bulk.sending import Run
from counterfoil.bulk.workbook import SIGNIFICANT_DIGITS, is_workbook, list_worksheets
from counterfoil.contracts import CounterfoilError, format_money

_COLUMNS = ("row", "key", "account", "amount", "currency", "status", "repeat", "reason", "intent")
_MAX_RESULT_BYTES = 1024**3
_has_our_header = re.compile(b"(?:" + BOM_UTF8 + rb")?\W?" + r"\W+".join(_COLUMNS).encode()).match

# A spreadsheet that expects another delimiter starts a cell after any of these, whatever the quotes say.
_formula_starts = re.compile(r"(?:^|(?<=[,;|\t\r\n]))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


class ResultFile:
    def __init__(self, source: Path, path: Path | None = None) -> None:
        """Fails now, before anything is sent, if the file could not or must not be written."""
        suffix = ".xlsx" if source.suffix.lower() == ".xlsx" else ".csv"
        self.path = path or source.with_name(f"{source.stem}.result{suffix}")
        with self._scratch():
            if not self.path.exists():
                return
            if self.path.samefile(source):
                raise CounterfoilError(f"{self.path} is the file being imported: give another --result")
            if not self._is_replaceable():
                raise CounterfoilError(f"{self.path} exists and is not a result file: give another --result")

    def write(self, run: Run, delimiter: str | None) -> bool:
        """Replaces the file whole or not at all. A run that sent nothing keeps an earlier result, and says False."""
        if set(run.statuses()) == {"not_sent"} and not run.answered and self.path.exists():
            return False
        with self._scratch() as scratch:
            if self.path.suffix.lower() == ".xlsx":
                _write_workbook(scratch, run)
            else:
                _write_csv(scratch, run, delimiter or ",")
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(self.path)
        return True

    def _is_replaceable(self) -> bool:
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            start = file.read(200)
        if is_workbook(start):
            return _is_result_workbook(self.path)
        return not start or bool(_has_our_header(start))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        try:
            with TemporaryDirectory(dir=self.path.parent, prefix=".counterfoil-") as folder:
                yield Path(folder, "result.csv")
        except OSError as error:
            raise CounterfoilError(
                f"cannot write {self.path}: {error.strerror}. Import the file again with another --result"
            ) from None


def _is_result_workbook(path: Path) -> bool:
    try:
        # A result of MAX_CREDITS rows can expand past the limit for an input, and only its first row is read.
        worksheets = list_worksheets(path.read_bytes(), max_expanded_bytes=_MAX_RESULT_BYTES)
        header = next(worksheets[0].read_rows(), None) if len(worksheets) == 1 else None
    except Fault:
        return False
    return header is not None and tuple(header.cells) == _COLUMNS


def _write_csv(path: Path, run: Run, delimiter: str) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(_COLUMNS)
        for values in _build_rows(run):
            writer.writerow(_format_csv_value(value, "," if delimiter == ";" else ".") for value in values)


def _format_csv_value(value: str | Decimal, decimal_mark: str) -> str:
    return _formula_starts.sub("'", value) if isinstance(value, str) else str(value).replace(".", decimal_mark)


def _write_workbook(path: Path, run: Run) -> None:
    workbook = Workbook(write_only=True)
    worksheet = workbook.create_sheet("Result")
    worksheet.freeze_panes = "A2"
    for letter, width in zip("ABCDEFGHI", (8, 24, 24, 16, 10, 18, 8, 60, 36), strict=True):
        worksheet.column_dimensions[letter].width = width

    def build_cell(value: str | Decimal) -> Cell:
        if isinstance(value, Decimal) and len(value.as_tuple().digits) <= SIGNIFICANT_DIGITS:
            cell = WriteOnlyCell(worksheet, float(value))
            cell.number_format = f"{0 * value}"
        else:
            cell = WriteOnlyCell(worksheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value)))
            # openpyxl would store "=1" as a formula, and "#N/A" as an error.
            cell.data_type = "s"
        return cell

    worksheet.append(_COLUMNS)
    for values in _build_rows(run):
        worksheet.append([None if value == "" else build_cell(value) for value in values])
    workbook.save(path)


def _build_rows(run: Run) -> Iterator[tuple[str | Decimal, ...]]:
    for credit, outcome in zip(run.credits, run.outcomes, strict=True):
        amount = Decimal(format_money(credit.amount_minor, credit.currency).split()[0].replace(",", ""))
        credit_values = Decimal(credit.row), credit.key, credit.account, amount, credit.currency
        yield *credit_values, outcome.status, "yes" if outcome.repeat else "", outcome.reason, outcome.intent
