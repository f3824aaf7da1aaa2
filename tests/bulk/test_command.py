"""What the command does with no gateway."""

import csv
import json
import os
import subprocess
import sys

import openpyxl
import pytest
from typer.testing import CliRunner

from counterfoil.bulk import Credit, Outcome, ResultFile, Run
from counterfoil.cli import app
from counterfoil.contracts import CounterfoilError

FILE = "Refunds\nkey;account;amount;currency;note\na;alice;25,00;EUR\nb;bob;1500;JPY\nc;bob;0,50;EUR\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("COUNTERFOIL_URL", raising=False)
    file = tmp_path / "credits.csv"
    file.write_text(FILE)
    return file


def invoke(file, *options, code):
    finished = CliRunner().invoke(app, ["credits", "import", str(file), *map(str, options)], catch_exceptions=False)
    assert finished.exit_code == code, finished.output
    return finished


def run_with(*texts):
    run = Run([Credit(2, text, text, 123450, "EUR") for text in texts])
    run.outcomes = [Outcome("refused", text, text) for text in texts]
    return run


def test_a_dry_run_shows_totals_by_currency_and_writes_nothing(file):
    assert invoke(file, "--dry-run", code=0).stdout.splitlines() == [
        "Credits: 3",
        "  25.50 EUR in 2 credits",
        "  1,500 JPY in 1 credit",
        "Title and total rows skipped: 1",
        "Columns ignored: 'note'",
    ]
    report = json.loads(invoke(file, "--dry-run", "--json", code=0).stdout)
    assert report["totals"] == {"EUR": {"count": 2, "amount_minor": 2550}, "JPY": {"count": 1, "amount_minor": 1500}}
    assert report["credits"][0] == {"row": 3, "key": "a", "account": "alice", "amount_minor": 2500, "currency": "EUR"}
    assert list(file.parent.iterdir()) == [file]


def test_faults_are_reported_by_row(file):
    file.write_text(FILE + "d;bob;1.234;EUR\n")
    assert invoke(file, "--yes", code=1).stderr.startswith("row 6: amount '1.234' is ambiguous")
    assert [each["row"] for each in json.loads(invoke(file, "--json", code=1).stdout)["faults"]] == [6]
    assert "1,259.50 EUR" in invoke(file, "--dry-run", "--decimal", "comma", code=0).stdout
    assert "cannot read" in invoke(file.parent / "missing.csv", code=1).stderr


def test_without_a_terminal_it_needs_yes(file):
    assert "give --yes" in invoke(file, code=1).stderr


def test_a_run_that_cannot_start_says_why_and_what_was_not_sent(file):
    finished = subprocess.run(
        [sys.executable, "-m", "counterfoil.cli", "credits", "import", file, "--yes"], capture_output=True, text=True
    )
    assert finished.returncode == 1 and "COUNTERFOIL_URL must be set" in finished.stderr
    assert file.with_name("credits.result.csv").read_text().count(";not_sent;") == 3


def test_the_result_never_replaces_the_input_or_a_strangers_file(file):
    link, other = file.with_name("link.csv"), file.with_name("other.csv")
    link.symlink_to(file)
    other.write_text(FILE)
    complaints = {file: "being imported", link: "being imported", other: "not a result", other / "x": "cannot write"}
    for result, complaint in complaints.items():
        assert complaint in invoke(file, "--yes", "--result", result, code=1).stderr
    assert file.read_text() == other.read_text() == FILE


@pytest.mark.parametrize("written_with", ",;\t")
def test_no_result_cell_can_run_as_a_formula_whichever_delimiter_opens_it(file, written_with):
    result = ResultFile(file)
    texts = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "\r=1", "a;=1", "a,=1", "a\n=1", 'a;"=1', "\uff1d1"]
    result.write(run_with(*texts), written_with)
    for opened_with in ",;\t":
        with result.path.open(encoding="utf-8-sig", newline="") as opened:
            cells = [cell for row in csv.reader(opened, delimiter=opened_with) for cell in row]
        assert len(cells) > len(texts)
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))] == []


def test_workbook_result_stores_text_as_text_and_replaces_only_a_result(tmp_path):
    source = tmp_path / "credits.xlsx"
    openpyxl.Workbook().save(source)
    texts = ["=1+1", "00123", "#N/A", "3-4"]
    for _ in range(2):
        assert ResultFile(source).write(run_with(*texts), None)
    rows = list(openpyxl.load_workbook(tmp_path / "credits.result.xlsx").active.iter_rows(min_row=2))
    assert [(row[1].value, row[1].data_type) for row in rows] == [(text, "s") for text in texts]
    assert (rows[0][3].value, rows[0][3].number_format) == (1234.5, "0.00")
    with pytest.raises(CounterfoilError, match="not a result file"):
        ResultFile(tmp_path / "credits.result.xlsx", source)


def test_a_failed_write_leaves_the_earlier_result_whole(file, monkeypatch):
    result = ResultFile(file)
    result.write(run_with("r-1"), ";")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(CounterfoilError, match="No space"):
        ResultFile(file).write(run_with("r-2"), ";")
    assert result.path.read_text().splitlines()[1:] == ["2;r-1;r-1;1234,50;EUR;refused;;r-1;r-1"]
    assert set(file.parent.iterdir()) == {file, result.path}
