"""`policy check` and `policy starter`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell
from counterfoil.cli.targets import ActionModules, load_actions

if TYPE_CHECKING:
    from counterfoil.gateway.policy import Budget, Case, Explanation, Policy

commands = typer.Typer(name="policy", help="Write and check the gateway's policy file.", no_args_is_help=True)


@commands.command()
def starter() -> None:
    """Print a policy to begin with."""
    from counterfoil.gateway.policy import STARTER_POLICY

    print(STARTER_POLICY, end="")


@commands.command()
def check(
    file: Annotated[Path | None, typer.Argument(envvar="COUNTERFOIL_POLICY_FILE", readable=False)] = None,
    action: Annotated[str | None, typer.Option(help="Explain the decision on a sample of this action.")] = None,
    group: Annotated[str | None, typer.Option(help="Needed only if the action is not registered.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Default: default.")] = None,
    amount: Annotated[str | None, typer.Option(metavar='"25.00 EUR"')] = None,
    model: Annotated[str | None, typer.Option()] = None,
    reference: Annotated[str | None, typer.Option()] = None,
    account: Annotated[str | None, typer.Option()] = None,
    fact: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    actions: ActionModules = None,
    json: shell.Json = False,
) -> None:
    """Find the mistakes in a policy file, and explain a sample decision. Needs no servers."""
    from datetime import UTC, datetime

    from counterfoil.contracts import DEFAULT_TENANT, parse_money
    from counterfoil.gateway.policy import Case, explain

    if action is None and any((group, tenant, amount, model, reference, account, fact)):
        shell.fail("a sample needs --action")
    case = None
    with shell.explained():
        groups = load_actions(actions).group_by_action
    policy = _read(file, groups, json)
    with shell.explained():
        if action is not None:
            amount_minor, currency = (None, None) if amount is None else parse_money(amount)
            case = Case(
                action=action,
                group=_group_of(action, group, groups),
                tenant=tenant or DEFAULT_TENANT,
                proposer="sample",
                model=model,
                reference=reference,
                account=account,
                amount_minor=amount_minor,
                currency=currency,
                labels=_labels(fact or []),
            )
    sample = explain(policy, case, datetime.now(UTC)) if case else None
    if json:
        shell.print_json({"version": policy.version, "errors": [], "warnings": [], "sample": sample})
        return
    print(f"Policy {policy.version} is valid. Rules: {len(policy.rules):,}. Budgets: {len(policy.budgets):,}.")
    if case and sample:
        _print_sample(case, sample)


def _read(file: Path | None, groups: Mapping[str, str], json: bool) -> Policy:
    from counterfoil.gateway.policy import PolicyError, read_policy

    try:
        return read_policy(file, groups)
    except PolicyError as error:
        if json:
            shell.print_json({"version": None, "errors": error.faults, "warnings": [], "sample": None})
        else:
            print(shell.printable(error), file=sys.stderr)
        shell.fail("no valid policy: the gateway would deny every new action")


def _group_of(action: str, given: str | None, groups: Mapping[str, str]) -> str:
    group = groups.get(action, given)
    if group is None:
        shell.fail(f"{action!r} is not a registered action: name its module with --actions, or give --group")
    if given not in (None, group):
        shell.fail(f"{action} is in group {group}, not {given!r}")
    return group


def _labels(facts: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for fact in facts:
        name, equals, value = fact.partition("=")
        if not name or not equals or name in labels:
            shell.fail(f"--fact takes NAME=VALUE, once for each name, not {fact!r}")
        labels[name] = value
    return labels


def _print_sample(case: Case, sample: Explanation) -> None:
    decision = sample.decision
    print(shell.printable(f"\nSample: {case.action} in group {case.group}, for tenant {case.tenant}"))
    for step in sample.steps:
        reached = "cannot tell" if (decision.rule, decision.code) == (step.rule, "needs_fact") else "matches"
        outcome = f"passed over, {step.passed_over}" if step.passed_over else reached
        print(f"  rule {step.rule} (line {step.line}): {outcome}")
    for budget in decision.budgets:
        print(f"  budget {budget.id}: {_describe(budget, case)}")
    denial = f" ({decision.code}). {decision.reason}" if decision.code else "."
    expiry = f" It waits for approval for {decision.expires_after}." if decision.expires_after else ""
    print(f"Decision: {decision.verdict}, by {decision.rule}{denial}{expiry}")
    if decision.budgets:
        print("The gateway releases it only if each budget has room.")
    if decision.shadow:
        print("The group is in shadow: this would be recorded, and nothing executed.")


def _describe(budget: Budget, case: Case) -> str:
    from counterfoil.contracts import format_money

    cap = format_money(budget.cap, budget.currency) if budget.currency else f"{budget.cap:,} intents"
    period = "for ever" if budget.period == "forever" else f"each {budget.period}"
    needed = (case.amount_minor or 0) if budget.currency else 1
    return f"at most {cap} per {budget.per}, {period}{'; the sample alone is over it' if needed > budget.cap else ''}"
