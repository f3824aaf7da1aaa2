"""Reading .xlsx workbooks. XlsxWriter writes them, so that the reader is not tested against its own library."""

from datetime import date
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest
import xlsxwriter
from typer.testing import CliRunner

from counterfoil.bulk import Credit, check_file
from counterfoil.bulk.workbook import MAX_EXPANDED_BYTES
from counterfoil.cli import app

HEADER = ["key", "account", "amount", "currency"]
CREDIT = ["r-1", "alice", 25, "EUR"]
EURO_ACCOUNTING = '_-* #,##0.00\\ "€"_-;\\-* #,##0.00\\ "€"_-;_-* "-"??\\ "€"_-;_-@_-'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "credits.xlsx"


def write_workbook(path, *, hidden_row_index=None, **rows_by_sheet):
    """Write one worksheet for each keyword. A cell is a value, or a tuple of a value and its number format."""
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in rows_by_sheet.items():
            worksheet = workbook.add_worksheet(name)
            if name == "hidden":
                worksheet.hide()
            if hidden_row_index is not None:
                worksheet.set_row(hidden_row_index, options={"hidden": True})
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row):
                    value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                    worksheet.write(row_index, column_index, value, workbook.add_format({"num_format": number_format}))
    return path


def get_only_fault(path, **options):
    checked = check_file(path, **options)
    [fault] = checked.faults
    assert checked.credits == []
    return fault


def test_built_in_accounting_format_is_read(path):
    write_workbook(path, credits=[HEADER, ["r-1", "alice", (12.5, 44), "USD"]])
    assert check_file(path).credits == [Credit(2, "r-1", "alice", 1250, "USD")]


def test_workbook_with_title_offset_note_and_total_gives_exact_credits(path):
    rows = [["Refunds"], [], [None, *HEADER], [None, *CREDIT, 50], [None, 1042, (123, "00000"), "1.234,50", "eur"]]
    write_workbook(path, notes=[["Amount"]], credits=[*rows, [None, "Total", None, 1259.5]], hidden=[HEADER, CREDIT])
    checked = check_file(path)
    assert checked.credits == [Credit(4, "r-1", "alice", 2500, "EUR"), Credit(5, "1042", "00123", 123450, "EUR")]
    assert (checked.skipped_rows, checked.ignored_sheets) == ([1, 6], ["notes", "hidden"])


@pytest.mark.parametrize(
    ("amount", "currency", "amount_minor"),
    [
        (19.99, "EUR", 1999),
        (1.1 * 3, "EUR", 330),
        (1.1 + 8.2, "EUR", 930),
        (1.234, "KWD", 1234),
        (9999999999999.99, "EUR", 10**15 - 1),
        ((1234.5, EURO_ACCOUNTING), "EUR", 123450),
        ((1234.5, "[$€-407]\\ #,##0.00;[Red]\\-#,##0.00"), "EUR", 123450),
        ((1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)'), "USD", 123450),
        ((1234.5, "#\\ ##0.00\\ [$PLN]"), "PLN", 123450),
        ((1500, "#,##0.00"), "JPY", 1500),
    ],
)
def test_numeric_amount_is_exact_whatever_the_decimal_option(path, amount, currency, amount_minor):
    write_workbook(path, credits=[HEADER, ["k", "bob", amount, currency]])
    assert check_file(path, decimal="comma").credits == [Credit(2, "k", "bob", amount_minor, currency)]


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("amount", (12.345, "0.00"), "use ROUND"),
        ("amount", (-5, "0.00;0.00"), "negative"),
        ("amount", 12345678901234.56, "lost digits"),
        *(
            ("amount", (5, number_format), "number format")
            for number_format in ("0%", '"$"0.00', "[$£-809]0.00", "#,##0,", '0.00 "DR"', "-0.00", "(0.00)")
        ),
        ("amount", (date(2024, 3, 1), "d.m"), "not a number"),
        ("amount", True, "not a number"),
        ("key", (date(2024, 3, 1), "d-mmm"), "as a date"),
        ("key", (12000, "0.00E+00"), "number format"),
        ("key", (7, '"R-"000'), "number format"),
        ("key", 1.1, "fraction"),
        ("key", 1234567890123456, "only 15 digits"),
        ("account", 1.2345678901234567e19, "only 15 digits"),
    ],
)
def test_cell_whose_value_differs_from_what_was_entered_or_is_shown_is_rejected(path, column, cell, expected):
    write_workbook(path, credits=[HEADER, (dict(zip(HEADER, CREDIT, strict=True)) | {column: cell}).values()])
    fault = get_only_fault(path)
    assert fault.row == 2 and str(fault).startswith(column) and expected in str(fault)


def test_formula_is_read_as_its_stored_result(path):
    with xlsxwriter.Workbook(path) as workbook:
        worksheet = workbook.add_worksheet()
        worksheet.write_row(0, 0, HEADER)
        for index, value in enumerate(CREDIT):
            worksheet.write_formula(1, index, "=Z1", value=value)
    assert check_file(path).credits == [Credit(2, "r-1", "alice", 2500, "EUR")]


def test_row_of_formulas_without_results_is_not_skipped_as_blank(path):
    workbook = openpyxl.Workbook()
    for row in (HEADER, CREDIT, ["=A2", "=B2", "=C2", "=D2"]):
        workbook.active.append(row)
    workbook.save(path)
    fault = check_file(path).faults[0]
    assert fault.row == 3 and "formula" in str(fault)


def test_hidden_row_and_debit_row_are_rejected(path):
    rows = [HEADER, CREDIT, ["r-2", "bob", 5, "EUR"]]
    fault = get_only_fault(write_workbook(path, credits=rows, hidden_row_index=2))
    assert fault.row == 3 and "hidden" in str(fault)
    assert "as a debit" in str(get_only_fault(write_workbook(path, credits=[HEADER, [*CREDIT, "Debit"]])))


def test_several_worksheets_with_credits_require_the_sheet_option(path):
    write_workbook(path, March=[HEADER, CREDIT], April=[HEADER, ["r-2", "bob", 7, "EUR"]])
    assert "'March', 'April'" in str(get_only_fault(path))
    assert "'May' is not in the workbook" in str(get_only_fault(path, sheet_name="May"))
    output = CliRunner().invoke(app, ["credits", "import", str(path), "--dry-run", "--sheet", "april"]).output
    assert "7.00 EUR in 1 credit" in output and "Worksheets ignored: 'March'" in output


def test_other_formats_and_damaged_workbooks_are_named(path):
    path.write_bytes(write_workbook(path, credits=[HEADER, CREDIT]).read_bytes()[:-100])
    assert "not a readable .xlsx workbook" in str(get_only_fault(path))
    path.write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")
    assert ".xls workbook or a password-protected" in str(get_only_fault(path))
    with ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
    assert ".ods" in str(get_only_fault(path))


def test_workbook_past_a_limit_is_rejected(path, monkeypatch):
    write_workbook(path, credits=[HEADER, CREDIT])
    monkeypatch.setattr("counterfoil.bulk.workbook.MAX_CELLS", 7)
    assert "limit of 7 cells" in str(get_only_fault(path))
    with ZipFile(path, "a", ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", bytes(MAX_EXPANDED_BYTES))
    assert "over the limit of 64 MiB" in str(get_only_fault(path))
