"""The rows and cells that the CSV reader and the workbook reader both produce."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

# The limit of a worksheet. Blank rows count.
MAX_ROWS = 1_048_576
PADDING = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u200e\u200f\u2060\ufeff"


class NumberCell(str):
    """A workbook's numeric cell, as digits with a decimal point. `number_format` is its format code."""

    __slots__ = ("number_format",)
    number_format: str

    def __new__(cls, digits: str, number_format: str) -> Self:
        cell = super().__new__(cls, digits)
        cell.number_format = number_format
        return cell


class Row(NamedTuple):
    number: int
    """The row number that a spreadsheet shows."""
    cells: list[str]
    """Without `PADDING` at either end."""
    source_text: str = ""
    """The row as a CSV file has it, with its quotes."""
    is_hidden: bool = False


type RowReader = Callable[[], Iterator[Row]]
