import json
import os
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from counterfoil.cli import app
from tests.support.processes import ROOT

PAGE = (ROOT / "docs/policy.md").read_text()
SHOP_ACTIONS = """
from counterfoil.gateway import Facts, action
from tests.support.notes import Note, NoteSent

@action(group="purchasing", facts=lambda note: Facts())
def buy(note: Note) -> NoteSent: ...

@action(group="accounts", facts=lambda note: Facts())
def delete_account(note: Note) -> NoteSent: ...
"""


@pytest.fixture(autouse=True)
def beside_the_pages_sample_with_no_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("COUNTERFOIL_")]:
        monkeypatch.delenv(name)
    Path("policy.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    Path("shop_actions.py").write_text(SHOP_ACTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("COUNTERFOIL_ACTIONS", "shop_actions")


def run(arguments, **variables):
    return CliRunner().invoke(app, shlex.split(arguments), env=variables, catch_exceptions=False)


def test_the_page_shows_what_the_command_prints():
    command, printed = re.search(r"```console\n\$ counterfoil (.*?)\n(.*?)```", PAGE, re.DOTALL).groups()
    result = run(command)
    assert (result.exit_code, result.stdout) == (0, printed)


def test_the_starter_passes_without_warnings_from_the_configured_path():
    Path("starter.yaml").write_text(run("policy starter").stdout)
    report = json.loads(run("policy check --json", COUNTERFOIL_POLICY_FILE="starter.yaml").stdout)
    assert re.fullmatch("[0-9a-f]{12}", report.pop("version"))
    assert report == {"errors": [], "warnings": [], "sample": None}


def test_a_sample_is_explained_in_json():
    sample = "--action buy --fact region=eu-1 --model anthropic/any"
    explained = json.loads(run(f"policy check policy.yaml {sample} --json").stdout)["sample"]
    assert [step["passed_over"] for step in explained["steps"]] == ["the action is not credit"] * 2 + [None]
    decision = explained["decision"]
    assert (decision["verdict"], decision["rule"], decision["shadow"]) == ("allow", "european-purchases", True)
    assert [budget["id"] for budget in decision["budgets"]] == ["runaway-agent"]


@pytest.mark.parametrize(
    ("sample", "said"),
    [
        ("--action credit --amount '5 EUR'", "deny, by per-order (needs_reference)"),
        ("--action credit --amount '2000.01 EUR' --reference a", "the sample alone is over it"),
        ("--action credit --model other", "deny, by @models"),
        ("--action buy --fact region=us", "the fact region is not eu-*"),
    ],
)
def test_a_sample_that_would_be_stopped_says_why(sample, said):
    result = run(f"policy check policy.yaml {sample}")
    assert result.exit_code == 0
    assert said in result.stdout


def test_errors_name_the_line_and_the_fix():
    Path("bad.yaml").write_text("rules:\n  - {id: a, then: alow}\n  - {id: b, currency: eur, then: deny}\n")
    plain, as_json = run("policy check bad.yaml"), run("policy check bad.yaml --json")
    assert plain.exit_code == as_json.exit_code == 1
    assert "line 2: then cannot be 'alow'. Did you mean allow?\nline 3: " in plain.stderr
    assert [(each["line"], each["fix"]) for each in json.loads(as_json.stdout)["errors"]] == [
        (2, "Did you mean allow?"),
        (3, "Write EUR."),
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "COUNTERFOIL_POLICY_FILE is not set"),
        ("policy.yaml --actions tests.support.notes", "line 1: 'delete_*' matches no registered action"),
        ("absent.yaml", "cannot read absent.yaml"),
        ("policy.yaml --amount '5 EUR'", "needs --action"),
        ("policy.yaml --action sell", "not a registered action"),
        ("policy.yaml --action credit --group purchasing", "is in group credits"),
        ("policy.yaml --action credit --amount 5", "currency code"),
        ("policy.yaml --action credit --fact region", "NAME=VALUE"),
    ],
)
def test_a_check_that_cannot_be_made_fails_with_the_cause(arguments, said):
    result = run(f"policy check {arguments}")
    assert result.exit_code == 1
    assert said in result.stderr
