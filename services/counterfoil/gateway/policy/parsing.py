"""From a file's bytes to a policy. What could silently match less than its author meant is an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from hashlib import sha256
from typing import TypeVar, get_args

from counterfoil.gateway.policy import values
from counterfoil.gateway.policy.budgets import Budget, Per, Period
from counterfoil.gateway.policy.document import MAX_POLICY_BYTES, Node, read_document
from counterfoil.gateway.policy.faults import Fault, PolicyError, invalid, quote
from counterfoil.gateway.policy.globs import Globs
from counterfoil.gateway.policy.model import SELECTORS, Policy, Rule, SelectedBudget, Selection, Verdict
from counterfoil.gateway.policy.word_processors import detect_document_format, replace_typography

T = TypeVar("T")

_NO_MODEL = "none"
DEFAULT_APPROVAL_EXPIRY = timedelta(hours=24)
_DEFAULT_DUPLICATE_WINDOW = timedelta(hours=24)
_POLICY_KEYS = ("blocked", "models", "shadow", "duplicate_window", "rules", "budgets")
_RULE_KEYS = ("id", *SELECTORS, "facts", "up_to", "then", "expires_after")
_BUDGET_KEYS = ("id", *SELECTORS, "per", "cap", "max_count", "period")


def parse_policy(data: bytes) -> Policy:
    """Raises `PolicyError`, with the first fault of each rule and budget."""
    if fault := detect_document_format(data):
        raise PolicyError(fault)
    try:
        return _build_policy(data)
    except PolicyError as error:
        raise PolicyError(*_attribute_to_typography(data, error.faults)[: values.MAX_FAULTS]) from None


def _attribute_to_typography(data: bytes, faults: tuple[Fault, ...]) -> list[Fault]:
    """Replace the `faults` that typographic characters cause by faults that name those characters."""
    if len(data) > MAX_POLICY_BYTES:
        return list(faults)
    text, typography_faults = replace_typography(data.decode(errors="surrogateescape"))
    if not typography_faults:
        return list(faults)
    try:
        _build_policy(text.encode(errors="surrogateescape"))
    except PolicyError as error:
        return list(faults) if error.faults == faults else [*typography_faults, *error.faults]
    return typography_faults


def _build_policy(data: bytes) -> Policy:
    sections = values.entries("a policy", read_document(data), _POLICY_KEYS, required=["rules"])
    reader = _Reader(sections)
    blocked, shadow = reader.globs("blocked", may_be_empty=True), reader.globs("shadow", may_be_empty=True)
    models = reader.globs("models", free_text=True)
    rules, budgets = reader.each("rules", reader.rule), reader.each("budgets", reader.budget)
    duplicate_window = reader.read_duplicate_window()
    if reader.faults:
        raise PolicyError(*sorted(reader.faults, key=lambda fault: fault.line or 0)[: values.MAX_FAULTS])
    return Policy(
        version=sha256(data).hexdigest()[:12],
        text=data.decode(),
        blocked=blocked,
        models=Globs([each for each in models.patterns if each != _NO_MODEL]) if models.patterns else None,
        allows_no_model=_NO_MODEL in models.patterns,
        shadow=shadow,
        rules=rules,
        budgets=budgets,
        duplicate_window=duplicate_window,
    )


class _Reader:
    """Carries on after a fault, so that one check shows them all."""

    def __init__(self, sections: dict[str, Node]) -> None:
        self.faults: list[Fault] = []
        self._sections = sections
        self._id_lines: dict[str, int] = {}

    def globs(self, key: str, **options: bool) -> Globs:
        if key in self._sections:
            with self._noting_faults():
                return values.globs(key, self._sections[key], **options)
        return Globs()

    def read_duplicate_window(self) -> timedelta | None:
        if node := self._sections.get("duplicate_window"):
            with self._noting_faults():
                return None if node.value == "off" else values.duration("duplicate_window", node)
        return _DEFAULT_DUPLICATE_WINDOW

    def each(self, key: str, read: Callable[[Node], T]) -> tuple[T, ...]:
        found = []
        with self._noting_faults():
            for node in values.items(key, self._sections[key]) if key in self._sections else ():
                if len(self.faults) < values.MAX_FAULTS:
                    with self._noting_faults():
                        found.append(read(node))
        return tuple(found)

    def rule(self, node: Node) -> Rule:
        keys = values.entries("a rule", node, _RULE_KEYS, required=["id", "then"])
        id = self._new_id(keys["id"])
        then: Verdict = values.choice("then", keys["then"], get_args(Verdict))
        up_to_minor, currency = values.money("up_to", keys["up_to"]) if "up_to" in keys else (None, None)
        if up_to_minor == 0:
            raise invalid(keys["up_to"].line, "no payment is as small as 0", "For no limit, remove up_to.")
        expires_after = DEFAULT_APPROVAL_EXPIRY if then == "ask" else None
        if expiry := keys.get("expires_after"):
            if then != "ask":
                cause = "expires_after is for approvals, and this rule asks for none"
                raise invalid(expiry.line, cause, "Remove it, or write `then: ask`.")
            expires_after = values.duration("expires_after", expiry)
        facts = _facts(keys["facts"]) if "facts" in keys else {}
        return Rule(id, node.line, _selection(keys, currency), facts, up_to_minor, then, expires_after)

    def budget(self, node: Node) -> SelectedBudget:
        keys = values.entries("a budget", node, _BUDGET_KEYS, required=["id", "per", "period"])
        id = self._new_id(keys["id"])
        if ("cap" in keys) == ("max_count" in keys):
            fix = "Write `cap: 100.00 EUR` or `max_count: 20`. For both, write two budgets."
            raise invalid(node.line, "a budget needs exactly one of cap and max_count", fix)
        cap, currency = (
            values.money("cap", keys["cap"]) if "cap" in keys else (values.count("max_count", keys["max_count"]), None)
        )
        per: Per = values.choice("per", keys["per"], get_args(Per))
        period: Period = values.choice("period", keys["period"], get_args(Period))
        return SelectedBudget(_selection(keys, currency), Budget(id, per, period, currency, cap), node.line)

    def _new_id(self, node: Node) -> str:
        id = values.name("an id", node)
        if id in self._id_lines:
            cause = f"the id {quote(id)} is already used on line {self._id_lines[id]}"
            raise invalid(node.line, cause, "Give each rule and budget its own.")
        self._id_lines[id] = node.line
        return id

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except PolicyError as error:
            self.faults += error.faults


def _selection(keys: dict[str, Node], implied_currency: str | None) -> Selection:
    globs = {
        key: values.currency_globs(node) if key == "currency" else values.globs(key, node, free_text=key == "tenant")
        for key in SELECTORS
        if (node := keys.get(key))
    }
    if implied_currency:
        currency = globs.setdefault("currency", Globs([implied_currency]))
        if set(currency.patterns) != {implied_currency}:
            cause = f"the amount is in {implied_currency}, so this applies to no other currency"
            raise invalid(currency.line, cause, "Remove currency, and write one rule or budget for each currency.")
    return Selection(globs)


def _facts(node: Node) -> dict[str, Globs]:
    if not isinstance(node.value, dict) or not node.value:
        raise invalid(node.line, "facts must pair names with globs", 'Write it like `facts: {region: "eu-*"}`.')
    return {
        values.name("a fact's name", Node(each.line, name, quoted=True)): values.globs(name, each, free_text=True)
        for name, each in node.value.items()
    }
