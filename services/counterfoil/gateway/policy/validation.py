"""Finds the restrictions of a well-formed policy that cannot apply to the registered actions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod

from counterfoil.contracts import currencies
from counterfoil.gateway.policy.faults import Fault, did_you_mean, quote
from counterfoil.gateway.policy.globs import Globs
from counterfoil.gateway.policy.model import Policy, Rule, Selection

_ANY_TENANT = Globs(["*"])
_MAX_COMBINATIONS = 10_000
_MAX_CURRENCIES_SHOWN = 3
_split_at_wildcards = re.compile(r"[*?]|\[.*\]").split

_Conditions = dict[str, Globs]
"""The globs over free text: `tenant`, and `fact NAME` for each fact."""


def validate_policy(policy: Policy, groups: Mapping[str, str]) -> list[Fault]:
    """Return the errors in the file's order. `groups` maps each registered action to its group."""
    # A misspelt name also makes other rules look unreachable, so it is reported alone.
    faults = list(_find_unregistered_names(policy, groups))
    if not faults:
        analysis = _Analysis(policy, groups)
        faults = [*analysis.find_ineffective_rules(), *analysis.find_uncapped_currencies()]
    return sorted(faults, key=lambda fault: fault.line or 0)


def _find_unregistered_names(policy: Policy, groups: Mapping[str, str]) -> Iterator[Fault]:
    registered = {"action": set(groups), "group": set(groups.values())}
    selections = [rule.selection.globs for rule in policy.rules] + [entry.selection.globs for entry in policy.budgets]
    for selection in [{"action": policy.blocked}, {"group": policy.shadow}, *selections]:
        faults = [
            Fault(
                selection[kind].line,
                f"{quote(pattern)} matches no registered {kind}",
                f"{did_you_mean(pattern, names) or 'Correct or remove it.'}"
                " If a module of yours registers it, name that module with --actions.",
            )
            for kind, names in registered.items()
            if kind in selection
            for pattern in selection[kind].patterns
            if not any(map(Globs([pattern]).__contains__, names))
        ]
        yield from faults
        if not faults and "action" in selection and "group" in selection:
            action_globs, group_globs = selection["action"], selection["group"]
            if not any(action in action_globs and group in group_globs for action, group in groups.items()):
                cause = f"no action {action_globs} is in group {group_globs}"
                yield Fault(group_globs.line, cause, "Remove one of the two.")


@dataclass(frozen=True, slots=True, eq=False)
class _Region:
    """The proposals that one rule or budget selects."""

    index: int
    """In the policy's rules, or in its budgets."""
    mask: int
    """One bit for each pair of action and currency."""
    conditions: _Conditions


class _RegionIndex:
    """Looks regions up by a literal condition, so that a long policy is not compared pair by pair."""

    def __init__(self, regions: Iterable[_Region]) -> None:
        self._by_literal: defaultdict[tuple[str, str] | None, list[_Region]] = defaultdict(list)
        for region in regions:
            literals = [
                [(name, pattern) for pattern in globs.patterns]
                for name, globs in region.conditions.items()
                if globs.is_literal
            ]
            for key in min(literals, key=lambda keys: len(self._by_literal[keys[0]])) if literals else [None]:
                self._by_literal[key].append(region)

    def find_covering(self, conditions: _Conditions) -> list[_Region]:
        """Return, in the file's order, the regions whose conditions hold wherever `conditions` do."""
        keys = [None, *((name, globs.patterns[0]) for name, globs in conditions.items())]
        candidates = (region for key in keys for region in self._by_literal.get(key, ()))
        covering = (region for region in candidates if _covers(region.conditions, conditions))
        return sorted(covering, key=lambda region: region.index)


class _Analysis:
    """Actions and currencies are finite, so they are enumerated as bits. Tenants and facts are compared as globs."""

    def __init__(self, policy: Policy, groups: Mapping[str, str]) -> None:
        self._policy = policy
        self._groups = groups
        # None stands for a proposal without an amount.
        self._currencies = [None, *sorted(currencies())]
        self._all_currencies = (1 << len(self._currencies)) - 1
        self._currency_masks: dict[tuple[str, ...], int] = {}
        self._offsets = {action: index * len(self._currencies) for index, action in enumerate(groups)}
        self._blocked_mask = sum(
            self._all_currencies << offset for action, offset in self._offsets.items() if action in policy.blocked
        )
        self._rules = [self._build_region(index, rule.selection, rule.facts) for index, rule in enumerate(policy.rules)]
        self._rule_index = _RegionIndex(self._rules)

    def find_ineffective_rules(self) -> Iterator[Fault]:
        granted_later_mask = 0
        for rule, region in zip(reversed(self._policy.rules), reversed(self._rules), strict=True):
            reached_mask, hiding_rules = self._find_reached(region, region.conditions)
            if not region.mask & ~self._blocked_mask:
                cause = f"rule {rule.id} is never reached, because its actions are all blocked"
                yield Fault(rule.line, cause, "Remove it, or remove them from blocked.")
            elif not reached_mask:
                if not _states_default(rule, hiding_rules):
                    names = " and ".join(f"{earlier.id} on line {earlier.line}" for earlier in hiding_rules[:3])
                    cause = f"rule {rule.id} is never reached, because all of its cases go to {names}"
                    yield Fault(rule.line, cause, f"Move it above {hiding_rules[0].id}, or remove it.")
            elif rule.then == "deny" and not reached_mask & granted_later_mask:
                yield from self._find_misordered_denial(rule, region)
            if rule.then != "deny":
                granted_later_mask |= region.mask

    def _find_misordered_denial(self, rule: Rule, region: _Region) -> Iterator[Fault]:
        """Report a `deny` for some tenants or facts that follows a grant to all of them, and precedes no grant."""
        for other in self._rule_index.find_covering(region.conditions):
            earlier = self._policy.rules[other.index]
            is_grant = other.index < region.index and earlier.then != "deny" and other.mask & region.mask
            if is_grant and not _covers(region.conditions, other.conditions):
                cause = (
                    f"rule {rule.id} restricts nothing, because {earlier.id} on line {earlier.line} matches first"
                    " and what is left is denied by default"
                )
                yield Fault(rule.line, cause, f"Move it above {earlier.id}, or remove it.")
                return

    def find_uncapped_currencies(self) -> Iterator[Fault]:
        budgets = self._policy.budgets
        caps = [
            self._build_region(index, entry.selection, {})
            for index, entry in enumerate(budgets)
            if entry.budget.currency
        ]
        cap_index = _RegionIndex(caps)
        grants = [region for region in self._rules if self._policy.rules[region.index].then != "deny"]
        for cap in caps:
            entry = budgets[cap.index]
            action_mask = self._spread_over_actions(entry.selection, self._all_currencies & ~1)
            if uncapped := self._find_uncapped(cap, action_mask & ~cap.mask, grants, cap_index):
                rule, codes = uncapped
                shown = ", ".join(codes) if len(codes) <= _MAX_CURRENCIES_SHOWN else f"{len(codes)} other currencies"
                cause = (
                    f"budget {entry.budget.id} caps only {entry.budget.currency}, and rule {rule.id} on line"
                    f" {rule.line} also releases {shown} with no cap"
                )
                fix = (
                    f"Add `currency: {entry.budget.currency}` to {rule.id}, add a cap for each of its currencies,"
                    " or narrow the budget's actions."
                )
                yield Fault(entry.line, cause, fix)

    def _find_uncapped(
        self, cap: _Region, other_currencies_mask: int, grants: list[_Region], cap_index: _RegionIndex
    ) -> tuple[Rule, list[str]] | None:
        """Return the first rule that releases the actions of `cap` in currencies without a cap, and those codes."""
        for grant in grants:
            if not grant.mask & other_currencies_mask:
                continue
            for tenants in _intersect_globs(cap.conditions["tenant"], grant.conditions["tenant"]):
                mask = grant.mask & other_currencies_mask
                for tenant in tenants:
                    for other_cap in cap_index.find_covering({"tenant": tenant}):
                        mask &= ~other_cap.mask
                    mask = mask and mask & self._find_reached(grant, grant.conditions | {"tenant": tenant})[0]
                if mask:
                    return self._policy.rules[grant.index], self._list_currencies(mask)
        return None

    def _find_reached(self, region: _Region, conditions: _Conditions) -> tuple[int, list[Rule]]:
        """Return the bits of a rule that are reached under `conditions`, and the earlier rules that take the others."""
        rules = self._policy.rules
        limit = rules[region.index].up_to_minor
        reached_mask, hiding_indexes = 0, set()
        for combination in _split_conditions(conditions):
            mask = region.mask & ~self._blocked_mask
            for other in self._rule_index.find_covering(combination):
                if other.index >= region.index:
                    break
                other_limit = rules[other.index].up_to_minor
                if mask & other.mask and (other_limit is None or (limit is not None and limit <= other_limit)):
                    mask &= ~other.mask
                    hiding_indexes.add(other.index)
            reached_mask |= mask
        return reached_mask, [rules[index] for index in sorted(hiding_indexes)]

    def _build_region(self, index: int, selection: Selection, facts: Mapping[str, Globs]) -> _Region:
        currency_mask = self._all_currencies
        if globs := selection.globs.get("currency"):
            if globs.patterns not in self._currency_masks:
                bits = (1 << bit for bit, code in enumerate(self._currencies) if code in globs)
                self._currency_masks[globs.patterns] = sum(bits)
            currency_mask = self._currency_masks[globs.patterns]
        conditions = {f"fact {name}": globs for name, globs in facts.items()}
        conditions["tenant"] = selection.globs.get("tenant", _ANY_TENANT)
        return _Region(index, self._spread_over_actions(selection, currency_mask), conditions)

    def _spread_over_actions(self, selection: Selection, currency_mask: int) -> int:
        return sum(currency_mask << self._offsets[action] for action in selection.list_actions(self._groups))

    def _list_currencies(self, mask: int) -> list[str]:
        return [
            code
            for bit, code in enumerate(self._currencies)
            if code and any(mask >> (offset + bit) & 1 for offset in self._offsets.values())
        ]


def _states_default(rule: Rule, hiding_rules: list[Rule]) -> bool:
    """Whether `rule` is an unconditional `deny` that an action registered later would reach."""
    is_catch_all = rule.then == "deny" and not rule.selection.globs and not rule.facts
    return is_catch_all and all(earlier.selection.globs.keys() & {"action", "group"} for earlier in hiding_rules)


def _covers(outer: _Conditions, inner: _Conditions) -> bool:
    # A proposal may lack a fact, and then even `*` does not match it.
    return all(name in inner and globs.covers(inner[name]) for name, globs in outer.items())


def _split_conditions(conditions: _Conditions) -> list[_Conditions]:
    """Return each combination of one pattern per condition, since different rules may cover different ones."""
    if not 1 < prod(len(globs.patterns) for globs in conditions.values()) <= _MAX_COMBINATIONS:
        return [conditions]
    choices = [[Globs([pattern]) for pattern in globs.patterns] for globs in conditions.values()]
    return [dict(zip(conditions, combination, strict=True)) for combination in product(*choices)]


def _intersect_globs(first: Globs, second: Globs) -> Iterator[list[Globs]]:
    """Yield each part of the intersection, as single patterns that all of its names match."""
    if first.is_literal or second.is_literal:
        names, globs = (first, second) if first.is_literal else (second, first)
        yield from ([Globs([name])] for name in names.patterns if name in globs)
        return
    for patterns in product(first.patterns, second.patterns):
        left, right = (Globs([pattern]) for pattern in patterns)
        if left.is_literal or right.is_literal:
            yield from _intersect_globs(left, right)
            continue
        left_parts, right_parts = map(_split_at_wildcards, patterns)
        short_prefix, long_prefix = sorted((left_parts[0], right_parts[0]), key=len)
        short_suffix, long_suffix = sorted((left_parts[-1], right_parts[-1]), key=len)
        if long_prefix.startswith(short_prefix) and long_suffix.endswith(short_suffix):
            yield [left, right]
