"""Detects rows that another column marks as debits. Their unsigned amounts would be paid as credits."""

import re
from collections.abc import Iterator
from functools import lru_cache
from unicodedata import normalize

from counterfoil.bulk.faults import Fault, quoted
from counterfoil.bulk.sheet import Sheet
from counterfoil.bulk.table import Row
from counterfoil.contracts import currencies

_DEBIT_WORD = (
    "debit(?:s|ed|o)?|debet|dbit|dbt|dr|debe|soll|dare|addebito|belastung|afschrijving|withdrawals?|дебет|借方?"
)
_CREDIT_WORD = "credit(?:s|ed|o)?|[ck]redi?e?t|crdt|cr|haber|haben|avere|accredito|gutschrift|deposit|кредит|[貸贷]方?"
# Each means a debit only in a column that has its credit counterpart, or whose header says so.
# "-" is also a placeholder in a note, and "D" a grade.
_CREDIT_MARKS_BY_DEBIT_MARK = frozendict(
    {
        "-": {"+"},
        "-1": {"1", "+1"},
        "minus": {"plus"},
        "negative": {"positive"},
        "d": {"c", "k", "h"},
        "db": {"cr"},
        "s": {"h"},
        "af": {"bij"},
        "wn": {"ma"},
        "out": {"in"},
        "outflow": {"inflow"},
        "charge": {"credit", "refund"},
    }
)
_CREDIT_MARKS = frozenset(mark for marks in _CREDIT_MARKS_BY_DEBIT_MARK.values() for mark in marks)
_FALSE_MARKS = frozenset(("false", "no", "n", "f", "0", "falsch", "nein", "faux", "non", "falso"))

_is_debit_word = re.compile(
    rf"(?:{_DEBIT_WORD})(?:note|memo|entry|adjustment|amount|amt|betrag|flag)?-?|lastschrift"
).fullmatch
_is_credit_word = re.compile(rf"(?:{_CREDIT_WORD})(?:note|memo|entry|adjustment|flag)?").fullmatch
_is_direction_header = re.compile(
    rf"(?:(?:{_DEBIT_WORD}|db)(?:or)?(?:{_CREDIT_WORD})|(?:{_CREDIT_WORD})(?:or)?(?:{_DEBIT_WORD}|db)"
    r"|dc|cd|sh|afbij|inout|cdtdbt|\+-|-\+|(?:amount)?sign|signe|signo|segno|vorzeichen|direction|sens)"
    r"(?:ind|indicator|flag|code|mark|kennzeichen|kz)?"
).fullmatch
_is_outflow_header = re.compile(r"(?:money|paid|amount)out|outflows?").fullmatch
_is_signed_header = re.compile(r"(?:signed|net)(?:amount|amt|value)?|amountsigned|multiplier").fullmatch
_is_negative_number = re.compile(r"[^0-9]*[-(].*[1-9].*|.*[1-9][0-9.,]* ?-").fullmatch
_has_debit_word = re.compile(r"(?<![a-z])(?:debit(?![a-z]|.?card)|withdrawal|chargeback)").search
_PARENTHESIZED_SUFFIX = re.compile(r"(?<=\S)\s*[(\[][^()\[\]]*[)\]]$")
_LAST_WORD = re.compile(r"(?<=\S)[ _]([A-Za-z]{3})$")
_is_type_header = re.compile(r".*(?:type|typ|tipo|kind|side)").fullmatch
_is_salutation_header = re.compile(r"title|titel|salutation|anrede|prefix|honorific").fullmatch
_has_nonzero_digit = re.compile(r"[1-9]").search
_DASHES = str.maketrans("\u2212\u2013\u2014", "---")
_MAX_MARK_CHARS = 40


class DebitDetector:
    """Inspects the columns other than key, account, amount and currency, one row at a time."""

    def __init__(self, sheet: Sheet) -> None:
        self._header = sheet.header
        self._read_indexes = set(sheet.positions.values())
        self._credit_marks: set[tuple[int, str]] = set()
        self._possible_debits: dict[tuple[int, str], tuple[int, str]] = {}

    def check_row(self, row: Row) -> None:
        """Raise `Fault` if a cell of `row` marks it as a debit, whatever the other rows contain."""
        for index, cell in enumerate(row.cells):
            if not cell or index in self._read_indexes or len(cell) > _MAX_MARK_CHARS:
                continue
            if _is_debit(_normalize_header(self._get_header(index)), cell):
                raise self._build_fault(index, row.number, cell)
            mark = _normalize_mark(cell)
            if mark in _CREDIT_MARKS:
                self._credit_marks.add((index, mark))
            elif mark in _CREDIT_MARKS_BY_DEBIT_MARK:
                self._possible_debits.setdefault((index, mark), (row.number, cell))

    def find_paired_debits(self) -> Iterator[Fault]:
        """After the last row, yield the first use of each debit mark whose column also has its credit mark."""
        for (index, mark), (row_number, cell) in self._possible_debits.items():
            if any((index, credit_mark) in self._credit_marks for credit_mark in _CREDIT_MARKS_BY_DEBIT_MARK[mark]):
                yield self._build_fault(index, row_number, cell)

    def _get_header(self, index: int) -> str:
        return self._header[index] if index < len(self._header) else ""

    def _build_fault(self, index: int, row_number: int, cell: str) -> Fault:
        header = self._get_header(index)
        return Fault(
            f"{quoted(cell)} in column {quoted(header) if header else index + 1} may mark the row as a debit, and"
            " every row is paid as a credit: delete the debit rows, or the column if it means something else",
            row_number,
        )


@lru_cache(maxsize=1024)
def _normalize_mark(cell: str) -> str:
    """Return `cell` in lower case, with only its unaccented letters, digits and signs."""
    return "".join(
        char for char in normalize("NFKD", cell).translate(_DASHES).casefold() if char.isalnum() or char in "+-"
    )


@lru_cache(maxsize=1024)
def _normalize_header(header: str) -> str:
    """Return `header` as a mark, without a trailing currency code or parenthesized suffix."""
    if (last_word := _LAST_WORD.search(header)) and last_word[1].upper() in currencies():
        header = header[: last_word.start()]
    stem = _PARENTHESIZED_SUFFIX.sub("", header)
    # In "Type (Dr/Cr)" and "Dr (Cr)", the suffix identifies the column.
    marks_with_suffix = map(_normalize_mark, (header, header[len(stem) :]))
    mark = next(filter(_is_direction_header, marks_with_suffix), _normalize_mark(stem))
    return (mark.replace("-", "") if any(map(str.isalpha, mark)) else mark).removeprefix("is")


@lru_cache(maxsize=1024)
def _is_debit(header: str, cell: str) -> bool:
    mark = _normalize_mark(cell)
    if _is_signed_header(header) and _is_negative_number(cell.translate(_DASHES)):
        return True
    if _is_direction_header(header):
        # "1" is not accepted in a 0/1 column: either value could be the debit.
        return not (_is_credit_word(mark) or mark in _CREDIT_MARKS) or (mark == "1" and "sign" not in header)
    if _is_debit_word(header) or _is_outflow_header(header):
        is_zero = any(map(str.isdigit, mark)) and not _has_nonzero_digit(mark)
        return not (is_zero or mark in _FALSE_MARKS or mark in ("", "-"))
    if _is_credit_word(header) and mark in _FALSE_MARKS:
        return True
    if _is_type_header(header) and (mark in ("d", "db", "charge") or _has_debit_word(cell.casefold())):
        return True
    return bool(_is_debit_word(mark)) and not _is_salutation_header(header)
