"""Reads the worksheets of an .xlsx workbook as rows of text.

openpyxl's public read-only iterator does not report hidden rows or formulas without a result, and trusts the
dimensions that a worksheet declares. This module therefore uses its worksheet parser, and pyproject.toml pins
the minor version.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple, override
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from counterfoil.bulk.faults import Fault
from counterfoil.bulk.table import PADDING, NumberCell, Row, RowReader

MAX_EXPANDED_BYTES = 64 * 1024 * 1024
# Includes the empty cells to the left of a value, which take no space in the file.
MAX_CELLS = 5_000_000
# A spreadsheet keeps and shows 15 significant digits. The rest of a stored double is binary rounding error.
SIGNIFICANT_DIGITS = 15

# Built-in format 44, which openpyxl defines without the semicolons between its sections.
_ACCOUNTING_FORMAT = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
_ZIP_SIGNATURE = b"PK\x03\x04"
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_SAVE_AGAIN = 'save it as .xlsx with no password, or as "CSV UTF-8"'


class Worksheet(NamedTuple):
    name: str
    is_hidden: bool
    read_rows: RowReader


def is_workbook(data: bytes) -> bool:
    """Return whether `data` starts like a spreadsheet program's own format, supported or not."""
    return data.startswith((_ZIP_SIGNATURE, _COMPOUND_FILE_SIGNATURE))


def list_worksheets(data: bytes, max_expanded_bytes: int = MAX_EXPANDED_BYTES) -> list[Worksheet]:
    """Open the workbook in `data`. Raises `Fault` if it is too large, damaged or in another format."""
    if data.startswith(_COMPOUND_FILE_SIGNATURE):
        raise Fault(f"the file is an .xls workbook or a password-protected workbook: {_SAVE_AGAIN}")
    with _translate_parser_errors(), warnings.catch_warnings(action="ignore"):
        # ZipFile never returns more of a member than its declared size.
        with ZipFile(io.BytesIO(data)) as archive:
            expanded_bytes = sum(member.file_size for member in archive.infolist())
            names = archive.namelist()
        if expanded_bytes > max_expanded_bytes:
            raise Fault(
                f"the workbook expands to {expanded_bytes:,} bytes, over the limit of {max_expanded_bytes // 2**20}"
                " MiB: split it, or delete its other worksheets"
            )
        if "[Content_Types].xml" not in names or "xl/workbook.bin" in names:
            raise Fault(f"the file is a ZIP archive, such as .ods, .numbers or .xlsb, but not .xlsx: {_SAVE_AGAIN}")
        workbook = load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
    return [
        Worksheet(worksheet.title, worksheet.sheet_state != "visible", partial(_read_rows, worksheet))
        for worksheet in workbook.worksheets
    ]


@contextmanager
def _translate_parser_errors() -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    # openpyxl has no error type of its own: a damaged file raises KeyError, TypeError, zlib.error and others.
    except Exception as error:
        raise Fault(f"the file is not a readable .xlsx workbook ({error!r:.120}): {_SAVE_AGAIN}") from None


class _Parser(WorkSheetParser):
    @override
    def parse_cell(self, element: Any) -> Any:
        """Return a formula that has no stored result as its text, so that its row is not taken for blank."""
        cell: Any = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] != "str" and (formula := element.find(FORMULA_TAG)) is not None:
            cell["value"] = f"={formula.text or ''}"
        return cell

    @override
    def parse_extensions(self, element: Any) -> None:
        """Skip extensions, each of which would print a warning."""

    @override
    def parse_formatting(self, element: Any) -> None:
        """Skip conditional formatting, which can print a warning."""


def _read_rows(worksheet: Any) -> Iterator[Row]:
    @cache
    def get_number_format(style_id: int) -> str:
        number_format = ReadOnlyCell(worksheet, 1, 1, None, style_id=style_id).number_format or "General"
        return _ACCOUNTING_FORMAT if number_format == _ACCOUNTING_FORMAT.replace(";", "") else number_format

    workbook, cell_count = worksheet.parent, 0
    with _translate_parser_errors(), worksheet._get_source() as source:
        parser: Any = _Parser(source, worksheet._shared_strings, True, workbook.epoch, workbook._date_formats)
        for number, parsed_cells in parser.parse():
            cells: list[str] = []
            for cell in parsed_cells:
                if text := _format_value(cell["value"], get_number_format(cell["style_id"] or 0)):
                    cells += [""] * (cell["column"] - len(cells))
                    cells[cell["column"] - 1] = text
            if (cell_count := cell_count + len(cells)) > MAX_CELLS:
                raise Fault(f"the worksheet is over the limit of {MAX_CELLS:,} cells: delete its unused columns")
            attributes = parser.row_dimensions.pop(str(number), {})
            yield Row(number, cells, is_hidden=attributes.get("hidden") in ("1", "true"))


def _format_value(value: object, number_format: str) -> str:
    match value:
        case None:
            return ""
        case str():
            return unescape(value).strip(PADDING)
        case bool():
            return str(value).upper()
        case int():
            return NumberCell(str(value), number_format)
        case float():
            return NumberCell(f"{Decimal(f'{value:.{SIGNIFICANT_DIGITS}g}'):f}", number_format)
    # A date or a time, in ISO 8601.
    return str(value)
