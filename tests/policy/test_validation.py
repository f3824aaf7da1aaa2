from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.gateway.policy import STARTER_POLICY, decide, explain, validate_policy
from tests.policy.cases import NOW, credit, policy

GROUPS = {"credit": "credits", "buy": "purchasing"}


def rules(*conditions):
    return policy("rules:\n" + "".join(f"  - {{id: r{n}, {each}}}\n" for n, each in enumerate(conditions)))


@pytest.mark.parametrize(
    ("first", "second", "hidden"),
    [
        ("tenant: '*'", "action: credit", True),
        ("action: credit", "action: credit, tenant: acme", True),
        ("action: credit, tenant: acme", "action: credit", False),
        ("group: credits", "action: credit", True),
        ("group: credits", "action: [credit, buy]", False),
        ("tenant: [a, b]", "tenant: b", True),
        ("tenant: [a, b]", "tenant: [b, c]", False),
        ("tenant: 'a*'", "tenant: 'ab[cd]*'", True),
        ("tenant: 'a?'", "tenant: 'a*'", False),
        ("tenant: '*c*'", "tenant: '[cd]'", False),
        ("up_to: 5 EUR", "up_to: 5 EUR", True),
        ("up_to: 5 EUR", "up_to: 5.01 EUR", False),
        ("up_to: 5 EUR", "up_to: 1 USD", False),
        ("currency: EUR", "up_to: 5 EUR", True),
        ("currency: '*'", "action: credit", False),
        ("facts: {region: 'eu-*'}", "facts: {region: eu-1, tier: new}", True),
        ("facts: {region: '*'}", "action: credit", False),
    ],
)
def test_a_rule_that_an_earlier_one_hides_is_an_error(first, second, hidden):
    faults = validate_policy(rules(f"{first}, then: allow", f"{second}, then: ask"), GROUPS)
    assert [(fault.line, "r0 on line 2" in fault.cause) for fault in faults] == [(3, True)] * hidden


@pytest.mark.parametrize(
    ("conditions", "expected_cause"),
    [
        (["tenant: a, then: allow", "tenant: b, then: ask", "tenant: [a, b], then: deny"], "r0 on line 2 and r1"),
        (["action: buy, then: allow", "group: credits, then: allow", "tenant: a, then: deny"], "never reached"),
        (["currency: EUR, then: allow", "currency: USD, then: ask", "currency: [EUR, USD], then: deny"], "and r1"),
        (["facts: {a: x}, then: allow", "facts: {a: y}, then: allow", "facts: {a: [x, y]}, then: ask"], "and r1"),
        (["then: allow", "then: deny"], "never reached"),
        (["up_to: 5 EUR, then: allow", "currency: EUR, then: ask", "tenant: a, then: deny"], "restricts nothing"),
        (["up_to: 5 EUR, then: allow", "tenant: a, then: deny", "currency: EUR, then: ask"], None),
        (["tenant: a, up_to: 5 EUR, then: allow", "tenant: a, then: deny"], None),
        (["action: [buy, credit], then: allow", "then: deny"], None),
    ],
)
def test_rule_is_an_error_if_earlier_rules_together_make_it_ineffective(conditions, expected_cause):
    faults = validate_policy(rules(*conditions), GROUPS)
    assert [expected_cause in fault.cause for fault in faults] == [True] * bool(expected_cause)


def test_rule_for_blocked_action_is_an_error():
    [fault] = validate_policy(policy("blocked: buy\nrules: [{id: a, action: buy, then: ask}]"), GROUPS)
    assert "all blocked" in fault.cause


@pytest.mark.parametrize(
    ("budgets", "conditions", "expected_cause"),
    [
        (["cap: 5 EUR"], ["then: allow"], "other currencies"),
        (["cap: 5 EUR"], ["currency: [EUR, USD], then: ask"], "releases USD"),
        (["cap: 5 USD"], ["up_to: 5 EUR, then: allow"], "releases EUR"),
        (["cap: 5 EUR", "max_count: 5"], ["currency: [EUR, USD], then: allow"], "releases USD"),
        (["cap: 5 EUR", "cap: 5 USD, tenant: a"], ["currency: [EUR, USD], then: allow"], "releases USD"),
        (["cap: 5 EUR", "cap: 5 USD, action: buy"], ["currency: [EUR, USD], then: allow"], "releases USD"),
        (["cap: 5 EUR, tenant: 'a*'"], ["tenant: '*z', currency: USD, then: allow"], "releases USD"),
        (["cap: 5 EUR", "cap: 5 USD"], ["currency: [EUR, USD], then: allow"], None),
        (["cap: 5 EUR, action: credit"], ["currency: EUR, then: allow", "action: buy, then: allow"], None),
        (["cap: 5 EUR, tenant: 'a*'"], ["tenant: 'b*', currency: USD, then: allow"], None),
        (["cap: 5 EUR, tenant: a"], ["tenant: a, currency: USD, then: deny", "currency: [EUR, USD], then: ask"], None),
        (["cap: 5 EUR"], ["then: deny"], None),
    ],
)
def test_cap_is_an_error_if_it_leaves_an_allowed_currency_uncapped(budgets, conditions, expected_cause):
    lines = [f"  - {{id: b{index}, per: tenant, period: day, {keys}}}\n" for index, keys in enumerate(budgets)]
    faults = validate_policy(policy(f"budgets:\n{''.join(lines)}{rules(*conditions).text}"), GROUPS)
    assert [(fault.line, expected_cause in fault.cause) for fault in faults] == [(2, True)] * bool(expected_cause)


def test_a_selector_that_matches_no_registered_action_is_an_error():
    parsed = policy("""\
        blocked: ["cr*", "delete_*"]
        shadow: Purchasing
        rules:
          - {id: a, action: credit, group: purchasing, then: deny}
        budgets:
          - {id: b, action: [buy, credits], per: tenant, max_count: 1, period: day}
    """)
    expected = [(1, "'delete_*'"), (2, "mean purchasing?"), (4, "in group purchasing"), (6, "mean credit?")]
    for fault, (line, said) in zip(validate_policy(parsed, GROUPS), expected, strict=True):
        assert fault.line == line
        assert said in str(fault)
    assert validate_policy(policy(STARTER_POLICY), GROUPS) == []


CONDITIONS = st.tuples(
    st.sampled_from(["", "action: credit", "action: '*'", "group: credits", "action: [buy, credit]"]),
    st.sampled_from(["", "tenant: a", "tenant: 'a*'", "tenant: '?'", "tenant: [ab, b]"]),
    st.sampled_from(["", "up_to: 1 EUR", "up_to: 2 EUR", "currency: EUR", "currency: '*'"]),
    st.sampled_from(["", "facts: {region: eu}", "facts: {region: '*'}"]),
    st.sampled_from(["then: allow", "then: ask", "then: deny"]),
).map(lambda parts: ", ".join(filter(None, parts)))
CASES = [
    credit(action=action, group=GROUPS[action], tenant=tenant, amount_minor=amount, currency=currency, labels=labels)
    for action, tenant, (amount, currency), labels in product(
        GROUPS,
        ["a", "ab", "b"],
        [(None, None), (100, "EUR"), (101, "EUR"), (201, "EUR"), (1, "USD")],
        [None, {"region": "eu"}, {"region": "us"}],
    )
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(CONDITIONS, min_size=1, max_size=5))
def test_errors_and_explanations_agree_with_decisions(conditions):
    parsed = rules(*conditions)
    hidden = {f"r{fault.line - 2}" for fault in validate_policy(parsed, GROUPS) if "never reached" in fault.cause}
    for case in CASES:
        decision = decide(parsed, case, NOW)
        assert decision.rule not in hidden or decision.code == "needs_fact"
        last = explain(parsed, case, NOW).steps[-1]
        assert decision.rule == ("@default" if last.passed_over else last.rule)
