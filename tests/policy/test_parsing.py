from hashlib import sha256

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.gateway.policy import STARTER_POLICY, PolicyError, decide, parse_policy
from tests.policy.cases import NOW, credit, policy


def rule(*lines, then="deny"):
    """The given lines start at line 4."""
    return f"rules:\n  - id: a\n    then: {then}\n" + "".join(f"    {line}\n" for line in lines)


def budget(*lines, per="tenant", period="day"):
    """The given lines start at line 6."""
    head = f"rules: []\nbudgets:\n  - id: b\n    per: {per}\n    period: {period}\n"
    return head + "".join(f"    {line}\n" for line in lines)


def faults(data):
    with pytest.raises(PolicyError) as raised:
        parse_policy(data if isinstance(data, bytes) else data.encode())
    return raised.value.faults


MISTAKES = [
    ("", 1, "empty"),
    ("# nothing yet\n", 1, "empty"),
    ("---\n", 2, "`key: value`"),
    ("- id: a\n", 1, "`key: value`"),
    ("blocked: [a]\n", 1, "has no rules"),
    ("rules: []\n---\nrules: []\n", 2, "second document"),
    ("rules: []\nbudget: []\n", 2, "Did you mean budgets?"),
    ("rules: []\nbudgets:\n", 2, "`budgets: []`"),
    ("rules: []\nrules: []\n", 2, "already set on line 1"),
    ("rules: []\nmodels: []\n", 2, "empty list"),
    ("rules: []\nblocked:\n", 2, "no value"),
    ("rules: []\nblocked: &all [a]\n", 2, "anchors"),
    ("rules: []\nblocked: [*_refund]\n", 2, "Put quotes"),
    ("rules: []\nblocked: *\n", 2, "Put quotes"),
    ("rules: []\nblocked: !!python/name:os.getcwd a\n", 2, "tags"),
    ("rules: []\nblocked: [“delete_*”]\n", 2, "left double quotation mark"),
    ('rules: []\nblocked: ["a\n\n\n', 2, "quotes and brackets close"),
    ("rules: []\nblocked: [a\nshadow: [b]\n", 2, "quotes and brackets close"),
    ("rules: []\n? [a]\n: b\n", 2, "key must be text"),
    ("rules:\n\t- id: a\n", 2, "not tabs"),
    ("rules:\n  - id: a\n    then: deny\n   action: b\n", 4, "indentation"),
    ("rules: " + "[" * 100_000, 1, "nest"),
    ("rules: " + "[" * 12 + "]" * 12, 1, "nested deeper"),
    ("rules: []\n\x00", 2, "control character"),
    (b"rules: []\n# caf\xe9\n", 2, "not UTF-8"),
    ("rules: []\n".encode("utf-16"), None, "UTF-16"),
    (b"PK\x03\x04\x14\x00\x06\x00", None, "a Word, Pages or OpenDocument file"),
    (b"{\\rtf1\\ansi rules: []}", None, "rich text"),
    ("rules:\n  \N{EN DASH} id: a\n    then: deny\n", 2, "en dash"),
    ("rules:\n  \N{BULLET} id: a\n    then: deny\n", 2, "bullet"),
    ("rules:\n  - id: a\n\xa0\xa0\xa0\xa0then: deny\n", 3, "no-break space"),
    ("rules:\n  - {id: a, tenant: 'a\N{EN DASH}b', then: dny}  # \N{EM DASH}\n", 2, "Did you mean deny?"),
    ("rules: []\nduplicate_window: never\n", 2, "duplicate_window cannot be"),
    ("rules: []\n#" + " " * 1_000_000, None, "over 1,000,000 bytes"),
    ("rules:\n  - then: allow\n", 2, "has no id"),
    ("rules:\n  - {id: '@default', then: allow}\n", 2, "cannot be an id"),
    (rule() + "budgets:\n  - {id: a, per: tenant, period: day, max_count: 1}\n", 5, "already used on line 2"),
    (rule(then="Allow"), 3, "Did you mean allow?"),
    (rule(then="[allow]"), 3, "one value"),
    (rule("then: allow"), 4, "already set on line 3"),
    (rule("upto: 5 EUR"), 4, "Did you mean up_to?"),
    (rule("<<: {action: a}"), 4, "not a key"),
    (rule("up_to: 500"), 4, "currency code"),
    (rule("up_to: 1,000.00 EUR"), 4, "comma"),
    (rule("up_to: 0 EUR"), 4, "remove up_to"),
    (rule("up_to: 5 EUR", "currency: USD"), 5, "no other currency"),
    (rule("currency: eur"), 4, "Write EUR."),
    (rule("currency: [EUR, EURO]"), 4, "matches no currency"),
    (rule("action: []"), 4, "empty list"),
    (rule("action: credit, refund"), 4, "[one, two]"),
    (rule("action: 'credit|refund'"), 4, "[one, two]"),
    (rule("action: '!credit'"), 4, "only wildcards"),
    (rule("action: 'credit[s'"), 4, "only wildcards"),
    (rule("action: 'credit_[z-a]'"), 4, "matches nothing"),
    (rule("action: delete_.*"), 4, "no name holds '.'"),
    (rule("group: crédits"), 4, "no name holds 'é'"),
    ("```yaml\nrules: []\n```\n", 1, "Remove the ```"),
    ("rules:\n  - id:\N{NO-BREAK SPACE}a\n    then: deny\n", 2, "no-break space"),
    (rule("tenant: acme, globex"), 4, "straight quotes"),
    (rule("tenant: 'acme '"), 4, "space at one end"),
    (rule("tenant: 'ac\N{ZERO WIDTH SPACE}me'"), 4, "invisible"),
    (rule("tenant: null"), 4, "no value"),
    (rule("tenant: " + "a" * 256), 4, "over 255"),
    (rule("facts: region"), 4, "pair names"),
    (rule("facts: {region: eu, us}"), 4, "us has no value"),
    (rule("expires_after: 1h"), 4, "`then: ask`"),
    *((rule(f"expires_after: {text}", then="ask"), 4, "1s to 365d") for text in ("24", "1:30", "0s", "99999999d")),
    (budget(), 3, "exactly one"),
    (budget("cap: 5 EUR", "max_count: 5"), 3, "exactly one"),
    (budget("cap: 5 EUR", "currency: [EUR, USD]"), 7, "no other currency"),
    (budget("cap: 5 EUR", "currency: '*'"), 7, "no other currency"),
    (budget("cap: 5 EUR", "facts: {a: b}"), 7, "not a key of a budget"),
    (budget("max_count: -1"), 6, "whole number"),
    (budget("max_count: 1", per="order"), 4, "reference"),
    (budget("max_count: 1", period="weekly"), 5, "Did you mean week?"),
    ("rules: []\nbudgets:\n  - {id: b, per: tenant, max_count: 1}\n", 3, "has no period"),
]


@pytest.mark.parametrize(("text", "line", "said"), MISTAKES, ids=[said for *_, said in MISTAKES])
def test_a_mistake_is_an_error_with_its_line_and_fix(text, line, said):
    [fault] = faults(text)
    assert fault.line == line
    assert said in str(fault)
    assert fault.fix


def test_each_faulty_rule_is_reported_up_to_twenty():
    text = "rules:\n" + "".join(f"  - {{id: r{number}, then: maybe}}\n" for number in range(30))
    assert [fault.line for fault in faults(text)] == list(range(2, 22))


@pytest.mark.parametrize("tenant", ["NO", "0500", "1:30", "1e3", "true", "2030-01-01", "Müller", "'null'", "'A, B'"])
def test_every_value_is_text(tenant):
    parsed = policy(rule(f"tenant: {tenant}", then="allow"))
    assert decide(parsed, credit(tenant=tenant.strip("'")), NOW).verdict == "allow"
    assert decide(parsed, credit(), NOW).verdict == "deny"


def test_a_file_saved_on_windows_is_read_and_has_its_own_version():
    data = rule("up_to: 25 EUR", then="allow").replace("\n", "\r\n").encode("utf-8-sig")
    parsed = parse_policy(data)
    assert decide(parsed, credit(), NOW).verdict == "allow"
    assert parsed.version == sha256(data).hexdigest()[:12]
    assert parsed.text.encode() == data


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.integers(0, len(STARTER_POLICY)), st.integers(0, 8), st.text("\n\t :-[]{},'\"*&!?#|>%\\a0\x85", max_size=4))
def test_a_damaged_file_is_a_policy_or_an_error_with_a_line(start, length, typed):
    text = STARTER_POLICY[:start] + typed + STARTER_POLICY[start + length :]
    try:
        assert parse_policy(text.encode()).text == text
    except PolicyError as error:
        assert all(fault.line and fault.cause and fault.fix for fault in error.faults)
