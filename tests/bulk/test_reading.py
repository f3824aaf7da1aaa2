"""What a file is read as. Each form gives the right credits, or a fault that names its row and value."""

import pytest

from counterfoil.bulk import check_file
from counterfoil.bulk.checking import MAX_CREDITS
from counterfoil.bulk.faults import MAX_FAULTS
from counterfoil.bulk.sheet import MAX_BYTES
from counterfoil.bulk.table import MAX_ROWS

HEADER = "key,account,amount,currency\n"
ONE, TWO = "r-1,alice,25.00,EUR\n", "r-2,Zoë,1234.50,EUR\n"
PLAIN = HEADER + ONE + TWO

# The text, and the rows in which a spreadsheet shows its two credits.
FORMS = {
    "plain": (PLAIN, 2, 3),
    "bom and crlf": ("\ufeff" + PLAIN.replace("\n", "\r\n"), 2, 3),
    "cr": (PLAIN.replace("\n", "\r").rstrip(), 2, 3),
    "semicolons": ("Key;Account;Amount;Currency\nr-1;alice;25,00;EUR\nr-2;Zoë;1.234,50;EUR\n", 2, 3),
    "tabs": (PLAIN.replace(",", "\t"), 2, 3),
    "sep line": ("\ufeffsep=;\r\n" + PLAIN.replace(",", ";"), 2, 3),
    "titles": ('"Refunds; March, final",,,\nCurrency,EUR,,\n\n' + PLAIN, 5, 6),
    "blank rows": (f"{HEADER},,,\n{ONE}\n  \n{TWO},,,\n\n", 3, 6),
    "spaces": (' key , account , amount , currency\n r-1\u00a0, alice\u200b, 25 , eur\nr-2, "Zoë",1234.5,EUR', 2, 3),
    "spellings": ("CCY,Account No.,Idempotency-Key,AMOUNT:\nEUR,alice,r-1,25\nEUR,Zoë,r-2,1234.5", 2, 3),
    "extras": (',key,account,amount,currency,note\n0,r-1,alice,25,EUR,"a,\nb"\n1,r-2,Zoë,"1,234.50",EUR', 2, 3),
    "trailing delimiters": (HEADER + (ONE + TWO).replace("\n", ",\n"), 2, 3),
    "repeated header": (HEADER + ONE + HEADER + TWO, 2, 4),
    "total": (PLAIN + 'Total,,"1,259.50",\n', 2, 3),
    "subtotals": (f"{HEADER}{ONE},Subtotal,25,EUR\n{TWO},Subtotal,1234.5,EUR\nGrand total:,,1259.5,EUR", 2, 4),
    "separate accent": (PLAIN.replace("ë", "e\u0308"), 2, 3),
    "text formula": (PLAIN.replace("r-1", '="r-1"'), 2, 3),
}


@pytest.fixture
def check(tmp_path):
    def check(content, **options):
        file = tmp_path / "credits.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return check_file(file, **options)

    return check


def values(checked):
    assert checked.faults == []
    return [(each.row, each.key, each.account, each.amount_minor, each.currency) for each in checked.credits]


def only_fault(checked):
    [fault] = checked.faults
    assert checked.credits == []
    return fault.row, str(fault)


@pytest.mark.parametrize(("text", "first", "second"), FORMS.values(), ids=FORMS)
def test_files_as_spreadsheets_save_them_give_the_same_credits(check, text, first, second):
    assert values(check(text)) == [(first, "r-1", "alice", 2500, "EUR"), (second, "r-2", "Zoë", 123450, "EUR")]


@pytest.mark.parametrize(
    ("amount", "currency", "decimal", "amount_minor"),
    [
        *((each, "EUR", None, 123450) for each in ("1234,5", "1 234,50", "1\u00a0234,50", "1\u202f234.50", "+1234.5")),
        *((each, "EUR", None, 123450) for each in ("€1,234.50", "1.234,50\u00a0€", "EUR 1234.50", "1234,50 eur")),
        *((each, "CHF", None, 123450) for each in ("1'234.50", "1\u2019234.50", "Fr. 1'234.50")),
        *((amount, "EUR", None, 1250) for amount in (" €   12,50 ", "12,50 \u00a0 €", "12.50 CR", "€ 12.50 EUR Cr")),
        *((amount, "CHF", None, 123400) for amount in ("1'234.\u2013", "Fr. 1234.--", "1.234,- CHF")),
        ("¥   1,500.00", "JPY", None, 1500),
        ("1,234,567", "JPY", None, 1234567),
        ("1.234.567", "EUR", None, 123456700),
        ("₹1,23,456.00", "INR", None, 12345600),
        ("$.50", "USD", None, 50),
        ("kr. 50", "DKK", None, 5000),
        ("0,125", "KWD", None, 125),
        ("1234.567", "KWD", None, 1234567),
        ("1,234", "EUR", "point", 123400),
        ("1.234", "EUR", "comma", 123400),
        ("1,234", "KWD", "comma", 1234),
        ("92233720368547758.07", "EUR", None, 2**63 - 1),
    ],
)
def test_an_amount_with_one_reading_is_read_exactly(check, amount, currency, decimal, amount_minor):
    checked = check(f'{HEADER}k,alice,"{amount}",{currency}', decimal=decimal)
    assert values(checked) == [(2, "k", "alice", amount_minor, currency)]


@pytest.mark.parametrize(
    ("amount", "currency", "decimal", "says"),
    [
        *((each, code, None, "--decimal") for each in ("1,234", "1.234") for code in ("EUR", "JPY", "KWD")),
        *((each, "EUR", None, "too many decimals") for each in ("0.125", "1234,567", "1.2000", "1,234.567")),
        ("1.234", "EUR", "point", "too many decimals"),
        ("12.50", "EUR", "comma", "decimal comma"),
        ("1500.5", "JPY", None, "too many decimals"),
        *(
            (each, "EUR", None, "negative")
            for each in (
                "-5",
                "\u22125",
                "(5.00)",
                "5.00-",
                "€-5",
                "-€5",
                "5- €",
                "5 DR",
                "5.00Dr",
                "$   (5.00)",
                "-12,-",
            )
        ),
        *(("kr.50", "DKK", each, "50 or 0.50") for each in (None, "point")),
        ("EUR,50", "EUR", None, "50 or 0.50"),
        *((amount, "EUR", None, "zero") for amount in ("0,00", "€    -", "-   €")),
        ("1500.50", "JPY", None, "too many decimals"),
        ("#DIV/0!", "EUR", None, "spreadsheet error"),
        ("1.23E+11", "EUR", None, "lost digits"),
        *((each, "EUR", None, "does not stand for EUR") for each in ("$5", "5 USD", "5k", "5%", "5.")),
        *((each, "EUR", None, "not a number") for each in ("1,2,3", "12 50", "1.234.5", "1,234 567", "n/a", "9" * 99)),
        ("92233720368547758.08", "EUR", None, "largest"),
    ],
)
def test_any_other_amount_is_a_fault(check, amount, currency, decimal, says):
    row, problem = only_fault(check(f'{HEADER}k,alice,"{amount}",{currency}', decimal=decimal))
    assert row == 2 and says in problem and amount[:50] in problem


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("r-1,alice,25.00,EUR", "'r-1' is also in row 2"),
        ("1.23E+11,bob,5,EUR", "key '1.23E+11' is a number that a spreadsheet shortened"),
        ('k,"1,23457E+11",5,EUR', "account '1,23457E+11' is a number"),
        ("100 234,bob,5,EUR", "'100 234' was formatted"),
        ("100234.00,bob,5,EUR", "'100234.00' was formatted"),
        ("3-Mar,bob,5,EUR", "'3-Mar' was formatted"),
        ("k,4711.0,5,EUR", "'4711.0' was formatted"),
        ("k,#N/A,5,EUR", "'#N/A' stands for a missing value"),
        ("'-k,bob,5,EUR", "apostrophe"),
        ("=A2+1,bob,5,EUR", "formula"),
        ("clé,bob,5,EUR", "'clé' is not allowed"),
        (f"{'k' * 256},bob,5,EUR", "255"),
        ("k,b\x1bob,5,EUR", r"'b\x1bob' is not allowed"),
        ("k,b\u00a0ob,5,EUR", "no-break space"),
        ("k,Zo\ufffd,5,EUR", "wrong encoding"),
        ("k,bob,5,€", "currency '€'"),
        ("k,,5", "'k' has no account, currency"),
        (",,25.00,EUR", "has no key, account"),
        ("k,bob,12,50,EUR", "'12,50' may be one amount"),
        ("k,bob,5,EUR,late", "'late' is past the last column"),
        ('k,"bob,5,EUR\nj,eve,5,EUR', "not closed"),
        ("Total,,26.00,EUR", "'26.00' is not the sum of the credits above it, 25.00 EUR"),
        (",Total,5,EUR", "is not the sum"),
        ("Total,1 account,25,EUR", "looks like a total"),
        ("1,Total,25,EUR", "looks like a total"),
    ],
)
def test_a_damaged_row_is_a_fault(check, line, says):
    row, problem = only_fault(check(HEADER + ONE + line))
    assert row == 3 and says in problem


@pytest.mark.parametrize(
    ("text", "at", "says"),
    [
        ("", None, "is a header"),
        (ONE + TWO, None, "is a header"),
        (HEADER, 1, "no credits"),
        ("key,account,amount_minor,currency\nk,bob,2500,EUR", 1, "no column is called amount"),
        ("key,account,account id,amount,currency\n", 1, "'account' and 'account id'"),
        (ONE + HEADER + TWO, 1, "above the header"),
        ("key,account,currency,amount,\nk,bob,EUR,12,50", 2, "'12,50' may be one amount"),
        ('key,account,amount,currency,note\nk,bob,5,EUR,"\nj,eve,5,EUR,"\n', 2, "swallowed"),
        (f"{HEADER}{ONE}k,bob,5,USD\nTotal,,30,", 4, "not of one currency"),
    ],
)
def test_a_file_of_the_wrong_shape_is_a_fault(check, text, at, says):
    row, problem = only_fault(check(text))
    assert row == at and says in problem


@pytest.mark.parametrize(
    "amount", ["1,250.00", "12,50", "12,5", "1.250,00", "1 250,00", "1'250,00", "1,250", "1,25,000.00", "1,250,000",
               "€1,250.00", "12,50 €", "12,50 lei", "12, 50", "12,5000", "12,500000", "80,00-", "80,00 DR"]
)  # fmt: skip
@pytest.mark.parametrize(
    ("columns", "cells"), [("note", ""), ("note", ","), ("quantity,note", ""), ("a,b", ",x"), ("", "")]
)
def test_unquoted_amount_with_comma_is_rejected_whichever_column_follows(check, amount, columns, cells):
    row, problem = only_fault(check(f"key,account,currency,amount,{columns}\nk,bob,EUR,{amount}{cells}\n"))
    assert row == 2 and "may be one amount" in problem


def test_split_number_that_shifts_the_amount_column_is_rejected(check):
    assert "'1,250.00'" in only_fault(check("key,account,currency,gross,amount,note\nk,bob,EUR,1,250.00,30.00"))[1]


@pytest.mark.parametrize("cells", ['"12",50', '12,"50"', "12.00,50", "12,2024-03-01", "12,10423", "12,"])
def test_amount_before_a_numeric_cell_is_read_when_it_cannot_be_split(check, cells):
    assert values(check(f"key,account,currency,amount,note\nk,bob,EUR,{cells}\n")) == [(2, "k", "bob", 1200, "EUR")]


@pytest.mark.parametrize(
    ("column", "credit_mark", "debit_mark"),
    [
        ("Debit/Credit", "Credit", "Debit"),
        ("Dr/Cr", "CR", "DR"),
        ("D/C indicator", "C", "unknown"),
        ("Sign", "", "-"),
        ("Sign", "1", "-1"),
        ("+/-", "+", "\u2212"),
        ("Soll/Haben", "H", "S"),
        ("Af Bij", "Bij", "Af"),
        ("Type", "Refund", "Debit note"),
        ("Transaction type", "", "D"),
        ("Opération", "Crédit", "Débit"),
        ("CdtDbtInd", "CRDT", "DBIT"),
        ("Debit amount", "0.00", "80.00"),
        ("is_debit", "FALSE", "TRUE"),
        ("Credit?", "yes", "no"),
        ("Debit (EUR)", "", "80.00"),
        ("Debit amount USD", "", "80.00"),
        ("Money out", "", "80.00"),
        ("Paid out", "", "80.00"),
        ("Withdrawals", "", "80.00"),
        ("Debit/Credit (D/C)", "", "D"),
        ("Type (Dr/Cr)", "CR", "unknown"),
        ("Dr (Cr)", "CR", "DR"),
        ("Type", "ACH_CREDIT", "ACH_DEBIT"),
        ("Type", "Credit transfer", "Direct debit"),
        ("Type", "C - Credit", "D - Debit"),
        ("Type", "Refund", "Chargeback"),
        ("x", "Credit (+)", "Debit (-)"),
        ("Flow", "inflow", "outflow"),
        ("Multiplier", "1.0", "-1.0"),
        ("Signed amount", "20.00", "-80.00"),
        ("Net (EUR)", "20.00", "(80.00)"),
        ("x", "C", "D"),
        ("", "+", "-"),
    ],
)
def test_row_marked_as_debit_in_another_column_is_rejected(check, column, credit_mark, debit_mark):
    header, credit = f"key,account,amount,currency,{column}\n", f"r-1,alice,20.00,EUR,{credit_mark}\n"
    row, problem = only_fault(check(f"{header}r-2,bob,80.00,EUR,{debit_mark}\n{credit}"))
    assert row == 2 and "as a debit" in problem and debit_mark in problem
    assert values(check(header + credit)) == [(2, "r-1", "alice", 2000, "EUR")]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("note", "-"),
        ("size", "S"),
        ("grade", "D"),
        ("Title", "Dr."),
        ("method", "Debit card"),
        ("Debit account", "4711"),
        ("Debit ref", "4711"),
        ("Payment type", "Debit card"),
        ("Customer type", "Dr Office"),
        ("Balance", "-5.00"),
        ("Net", "-0.00"),
    ],
)
def test_cell_that_only_resembles_a_debit_mark_is_ignored(check, column, cell):
    assert len(values(check(f"key,account,amount,currency,{column}\nk,bob,5.00,EUR,{cell}\n"))) == 1


@pytest.mark.parametrize(
    "key",
    ["3/4/2024", "12/31/24", "31.12.2024", "2024-03-04", "2024/3/4", "2024. 03. 04.", "4-3-2024", "3/4", "03.04.",
     "3/4/2024 0:00", "2024-03-04T00:00:00Z", "3/4/2024 12:00:00 AM", "12:30:00", "03-Mar", "Mar-24", "04. Mrz",
     "Mrz 24", "janv.-24", "04-ene", "4-mag-24", "4.sty", "04/out", "4-mrt", "4.maalis", "March 4, 2024", "Mar 4",
     "4 de marzo de 2024", "Monday, March 4, 2024", "2024-Mar-04"],
)  # fmt: skip
def test_key_turned_into_a_date_is_rejected(check, key):
    assert f"{key!r} was formatted as a date" in only_fault(check(f'{HEADER}"{key}",bob,5,EUR'))[1]


@pytest.mark.parametrize("key", ["1,23E+11", "1.23e+011", "1.23E11", "1E-05", "1,2E-07", "123.5E+9", "1.E+05"])
def test_key_turned_into_scientific_notation_is_rejected(check, key):
    assert "scientific notation" in only_fault(check(f'{HEADER}"{key}",bob,5,EUR'))[1]


def test_keys_that_only_resemble_dates_are_accepted(check):
    keys = [
        "refund-2024-03-04",
        "2024-001",
        "12/2024",
        "40-47-84",
        "ref-24",
        "12-bob",
        "mar-2024-001",
        "1234:56",
        "10",
        "100",
    ]
    assert [row[1] for row in values(check(HEADER + "".join(f"{key},bob,1,EUR\n" for key in keys)))] == keys


@pytest.mark.parametrize(
    ("first", "second"), [("00123", "123"), ("r-7", "R-007"), ("Ab", "aB"), ("1.10", "1.1"), ("0", "00")]
)
def test_keys_that_differ_only_by_zeros_or_case_are_rejected(check, first, second):
    row, problem = only_fault(check(f"{HEADER}{first},bob,5,EUR\n{second},eve,6,EUR"))
    assert row == 3 and f"{second!r} differs only by zeros or letter case from {first!r} in row 2" in problem


def test_names_that_only_resemble_damage_are_kept_as_written(check):
    names = [("00123", "123 456 789"), ("12e45", "1200.00"), ("#1041", "Total"), ("Aa", "a,b"), ("aB", "-x")]
    rows = "".join(f'{key},"{account}",1,EUR\n' for key, account in names)
    assert [row[1:3] for row in values(check(HEADER + rows))] == names


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(check, encoding):
    assert "--encoding" in only_fault(check(PLAIN.encode(encoding)))[1]
    assert "--encoding" in only_fault(check(PLAIN, encoding="excel"))[1]
    assert values(check(PLAIN.encode(encoding), encoding=encoding)) == values(check(PLAIN))


def test_every_fault_is_counted_and_the_first_are_listed(check):
    checked = check(HEADER + ONE + "1E+5,#REF!,-1,EUR\n" * 40)
    assert (checked.fault_count, len(checked.faults), checked.credits) == (120, MAX_FAULTS, [])
    assert [fault.row for fault in checked.faults[:4]] == [3, 3, 3, 4]


def test_a_file_past_a_limit_is_refused(check):
    assert "32 MiB" in only_fault(check(b" " * (MAX_BYTES + 1)))[1]
    assert "1,048,576 rows" in only_fault(check(PLAIN + "\n" * MAX_ROWS))[1]
    assert "100,000 credits" in only_fault(check(HEADER + ONE * 2 * MAX_CREDITS))[1]


def test_the_limit_counts_credits_and_not_titles(check, monkeypatch):
    monkeypatch.setattr("counterfoil.bulk.checking.MAX_CREDITS", 2)
    assert len(values(check("Refunds\n" + PLAIN))) == 2
    assert "split it" in only_fault(check(PLAIN + "r-3,bob,1,EUR"))[1]
