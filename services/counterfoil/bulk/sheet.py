"""A CSV file or a worksheet as a spreadsheet shows it: a header somewhere near the top, and numbered rows under it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from counterfoil.bulk.faults import Fault, quoted
from counterfoil.bulk.table import MAX_ROWS, PADDING, Row, RowReader
from counterfoil.bulk.workbook import is_workbook, list_worksheets

MAX_BYTES = 32 * 1024 * 1024
MAX_HEADER_ROW = 50

_DELIMITERS = ",;\t|"
# An instruction to the spreadsheet, which does not show it as a row.
_declared_delimiter = re.compile(r'"?sep=([^\w"\r\n])"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE).match
_NO_HEADER = f"none of the first {MAX_HEADER_ROW} rows is a header: name the columns key, account, amount and currency"


class Cells(NamedTuple):
    key: str
    account: str
    amount: str
    currency: str


_COLUMN_OF = {name: name for name in Cells._fields} | {
    **dict.fromkeys(("idempotencykey", "operationkey", "creditkey"), "key"),
    **dict.fromkeys(("accountid", "accountno", "accountnumber"), "account"),
    "creditamount": "amount",
    **dict.fromkeys(("currencycode", "ccy"), "currency"),
}


@dataclass(frozen=True, slots=True)
class Sheet:
    read_rows: RowReader
    delimiter: str | None
    """None for a worksheet."""
    header_row: int
    header: list[str]
    positions: dict[str, int]
    ignored_sheets: list[str] = field(default_factory=list)

    def rows(self) -> Iterator[Row]:
        """Yield every row except blank rows and the header, which a report may repeat."""
        return (row for row in self.read_rows() if row.cells != self.header and any(row.cells))

    def cells(self, row: list[str]) -> Cells:
        return Cells(*(row[at] if at < len(row) else "" for at in self.positions.values()))

    def ignored_columns(self) -> list[str]:
        return [name for at, name in enumerate(self.header) if name and at not in self.positions.values()]


def open_sheet(path: Path, encoding: str, sheet_name: str | None) -> Sheet:
    """Open a CSV file or a workbook, whichever the content of `path` is, and find its header."""
    data = _read_bytes(path)
    if is_workbook(data):
        return _open_worksheet(data, sheet_name)
    if sheet_name is not None:
        raise Fault(f"--sheet {quoted(sheet_name)} needs an .xlsx workbook, and the file is text")
    return _open_csv(_decode_text(data, encoding))


def _open_csv(text: str) -> Sheet:
    delimiters = _DELIMITERS
    if declared := _declared_delimiter(text):
        text, delimiters = text[declared.end() :], declared[1]
    headers: dict[str, Row] = {}
    for delimiter in delimiters:
        rows: list[Row] = []
        # Under the wrong delimiter, a valid file has misplaced quotes.
        with suppress(Fault):
            rows.extend(islice(_read_csv_rows(text, delimiter, strict=False), MAX_HEADER_ROW))
        if header := _find_header(iter(rows)):
            headers[delimiter] = header
    if not headers:
        hint = ". The file is not plain UTF-8: give --encoding, such as utf-16-le" if "\0" in text else ""
        raise Fault(_NO_HEADER + hint)
    delimiter, header = max(headers.items(), key=lambda item: _count_known_columns(item[1]))
    read_rows = partial(_read_csv_rows, text, delimiter)
    return Sheet(read_rows, delimiter, header.number, header.cells, _find_positions(header))


def _open_worksheet(data: bytes, sheet_name: str | None) -> Sheet:
    worksheets = list_worksheets(data)
    if sheet_name is None:
        candidates = [worksheet for worksheet in worksheets if not worksheet.is_hidden]
    else:
        candidates = [worksheet for worksheet in worksheets if worksheet.name.casefold() == sheet_name.casefold()]
        if not candidates:
            names = ", ".join(quoted(worksheet.name) for worksheet in worksheets)
            raise Fault(f"--sheet {quoted(sheet_name)} is not in the workbook, which has {names or 'no worksheet'}")
    headers = {worksheet: header for worksheet in candidates if (header := _find_header(worksheet.read_rows()))}
    if not headers:
        raise Fault(f"in each visible worksheet of the workbook, {_NO_HEADER}" if sheet_name is None else _NO_HEADER)
    complete = [
        worksheet for worksheet, header in headers.items() if _count_known_columns(header) == len(Cells._fields)
    ]
    if len(complete) > 1:
        names = ", ".join(quoted(worksheet.name) for worksheet in complete)
        raise Fault(f"the worksheets {names} each have a header for credits: choose one with --sheet")
    selected, header = max(headers.items(), key=lambda item: _count_known_columns(item[1]))
    ignored_sheets = [worksheet.name for worksheet in worksheets if worksheet is not selected]
    return Sheet(selected.read_rows, None, header.number, header.cells, _find_positions(header), ignored_sheets)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Fault(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise Fault(f"the file is over the limit of {MAX_BYTES // 2**20} MiB: split it")
    return data


def _decode_text(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise Fault(f"--encoding: {quoted(encoding)} is not a text encoding. Try cp1252 or utf-16") from None
    except UnicodeError as error:
        raise Fault(
            f'the file is not text in {encoding} ({error}). Save it as "CSV UTF-8", or give --encoding, such as'
            " cp1252 or utf-16"
        ) from None


def _read_csv_rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[Row]:
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = start = 0
    try:
        for number, cells in enumerate(reader, 1):
            if number > MAX_ROWS:
                raise Fault(f"the file is over the limit of {MAX_ROWS:,} rows, blank ones included")
            end = stream.tell()
            yield Row(number, [cell.strip(PADDING) for cell in cells], text[start:end])
            start = end
    except csv.Error as error:
        raise Fault(f'the rest cannot be read ({error}). Look for a " that is not closed', number + 1) from None


def _find_header(rows: Iterator[Row]) -> Row | None:
    """Return the first row that names the most known columns, or None if no row names one."""
    header = max(takewhile(lambda row: row.number <= MAX_HEADER_ROW, rows), key=_count_known_columns, default=None)
    return header if header and _count_known_columns(header) else None


def _count_known_columns(row: Row) -> int:
    return len(set(_columns(row.cells)) - {None})


def _find_positions(header: Row) -> dict[str, int]:
    return {name: _position(name, header.cells, header.number) for name in Cells._fields}


def _columns(row: list[str]) -> list[str | None]:
    return [_COLUMN_OF.get("".join(filter(str.isalnum, cell)).casefold()) for cell in row]


def _position(name: str, header: list[str], number: int) -> int:
    match [at for at, column in enumerate(_columns(header)) if column == name]:
        case [at]:
            return at
        case [one, other, *_]:
            both = f"{quoted(header[one])} and {quoted(header[other])}"
            raise Fault(f"{both} could each be the {name} column: rename one", number)
    found = ", ".join(map(quoted, islice(filter(None, header), 20)))
    raise Fault(f"no column is called {name}: add or rename one. The header has {found}", number)
