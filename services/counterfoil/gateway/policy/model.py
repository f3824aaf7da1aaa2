"""A policy, the case that is put to it, and its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

import msgspec

from counterfoil.gateway.policy.budgets import Budget
from counterfoil.gateway.policy.globs import Globs

Verdict = Literal["allow", "ask", "deny"]
SELECTORS = ("action", "group", "tenant", "currency")

_MAX_SCOPES = 4096


class Case(msgspec.Struct, kw_only=True, gc=False):
    """All that a policy sees of a proposal."""

    action: str
    group: str
    tenant: str
    proposer: str
    model: str | None = None
    reference: str | None = None
    account: str | None = None
    amount_minor: int | None = None
    currency: str | None = None
    labels: Mapping[str, str] | None = None
    valid_until: datetime | None = None
    """The earliest of its evidence."""


class Decision(msgspec.Struct, frozen=True):
    verdict: Verdict
    rule: str
    """A rule's or budget's id, or `@blocked`, `@models`, `@evidence`, `@duplicate` or `@default`."""
    code: str | None = None
    reason: str | None = None
    """A sentence for a denial or a duplicate. It quotes nothing that the caller sent."""
    shadow: bool = False
    """The group is in shadow, and the verdict is what would have happened."""
    expires_after: timedelta | None = None
    budgets: tuple[Budget, ...] = ()
    """To reserve at release. Empty for a denial."""


@dataclass(frozen=True, slots=True)
class Selection:
    """The globs of a rule or budget, by selector. One that is left out selects everything."""

    globs: Mapping[str, Globs]

    def mismatch(self, case: Case, restricts: bool) -> str | None:
        """The first selector that the case does not meet. Naming no money does not dodge a restriction."""
        for selector, globs in self.globs.items():
            if (value := getattr(case, selector)) not in globs and not (value is None and restricts):
                return selector
        return None

    def list_actions(self, groups: Mapping[str, str]) -> list[str]:
        """Return the selected actions. `groups` maps each registered action to its group."""
        action_globs, group_globs = self.globs.get("action", groups), self.globs.get("group", groups.values())
        return [action for action, group in groups.items() if action in action_globs and group in group_globs]


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    line: int
    selection: Selection
    facts: Mapping[str, Globs]
    up_to_minor: int | None
    then: Verdict
    expires_after: timedelta | None

    def above_limit(self, case: Case) -> bool:
        if self.up_to_minor is None:
            return False
        return self.then == "allow" if case.amount_minor is None else case.amount_minor > self.up_to_minor

    def mismatch(self, case: Case) -> str | None:
        return self.selection.mismatch(case, restricts=self.then != "allow")

    def contrary_fact(self, case: Case) -> str | None:
        """A fact that rules the case out. A missing one does so only for `allow`: it must not dodge a restriction."""
        for name, globs in self.facts.items():
            label = case.labels.get(name) if case.labels else None
            if label not in globs if label else self.then == "allow":
                return name
        return None

    def missing_fact(self, case: Case) -> str | None:
        if case.currency is None and "currency" in self.selection.globs:
            return "amount"
        for name in self.facts:
            if not (case.labels and case.labels.get(name)):
                return name
        return None


@dataclass(frozen=True, slots=True)
class SelectedBudget:
    selection: Selection
    budget: Budget
    line: int


@dataclass(frozen=True, slots=True)
class Scope:
    """What applies to one action, group, tenant and currency."""

    blocked: bool
    shadow: bool
    rules: tuple[Rule, ...]
    budgets: tuple[Budget, ...]
    grants: dict[str, Decision] = field(default_factory=dict)
    """The decisions to allow or ask that have been made here, by rule, for reuse."""


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    version: str
    """The first 12 hex digits of the SHA-256 of the file."""
    text: str = field(repr=False)
    blocked: Globs
    models: Globs | None
    allows_no_model: bool
    shadow: Globs
    rules: tuple[Rule, ...]
    budgets: tuple[SelectedBudget, ...]
    duplicate_window: timedelta | None
    """How long an MCP payment makes an equal one need approval. None disables the check."""
    # The model is no part of the key: callers choose it freely, and could empty the cache with it.
    _scopes: dict[tuple[str, str, str, str | None], Scope] = field(default_factory=dict, init=False, repr=False)

    def scope(self, case: Case) -> Scope:
        key = (case.action, case.group, case.tenant, case.currency)
        if (scope := self._scopes.get(key)) is None:
            if len(self._scopes) >= _MAX_SCOPES:
                self._scopes.clear()
            scope = self._scopes[key] = self._select(case)
        return scope

    def _select(self, case: Case) -> Scope:
        return Scope(
            blocked=case.action in self.blocked,
            shadow=case.group in self.shadow,
            rules=tuple(rule for rule in self.rules if not rule.mismatch(case)),
            budgets=tuple(each.budget for each in self.budgets if not each.selection.mismatch(case, restricts=True)),
        )
