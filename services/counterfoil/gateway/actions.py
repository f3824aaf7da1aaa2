"""An action is something that may be proposed: its parameters, the facts that policy sees, and what it releases."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Self, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, model_validator

from counterfoil.consumers.effects import Effect
from counterfoil.contracts import MAX_MINOR, CounterfoilError, CurrencyCode, Message, contract_of
from counterfoil.contracts.fidelity import unfaithful_fields
from counterfoil.credits import CreditApplied, CreditRequested, Label

# What every model provider takes as a tool's name.
_is_name = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}").fullmatch
_names_a_control = re.compile(r"killswitch|polic(y|ies)|approv|shadowmode").search


class ActionError(CounterfoilError):
    """An action is declared wrongly."""


class Facts(BaseModel):
    """All that rules and budgets know of an action's parameters."""

    model_config = ConfigDict(strict=True, extra="forbid")

    account: Label | None = None
    amount_minor: Annotated[int, Field(ge=0, le=MAX_MINOR)] | None = None
    currency: CurrencyCode | None = None
    labels: dict[str, str] | None = None

    @model_validator(mode="after")
    def _money_is_whole(self) -> Self:
        if (self.amount_minor is None) != (self.currency is None):
            raise ValueError("an amount and its currency come together")
        return self


class Action:
    """Made by `@action`."""

    def __init__(
        self,
        build: Callable[[Any], Message],
        name: str,
        group: str,
        facts: Callable[[Any], Facts],
        receipt: type[Message] | None,
    ) -> None:
        self.name = check_group(name, "an action's name")
        self.group = check_group(group)
        if _names_a_control(re.sub(r"[_-]", "", name.lower())):
            raise ActionError(
                f"{name} is named like a control: the kill switch, policy and approvals are never actions"
            )
        self.description = inspect.getdoc(build) or ""
        self.build = build
        self.facts = facts
        self.receipt = receipt
        self.params, self.message = _signature(name, build)
        self.contract = contract_of(self.message)
        self.effect = self.message if issubclass(self.message, Effect) else None
        self.takes_reference = "reference" in self.params.model_fields
        self.echoed = _json_names(self.message) - self.contract.incidental
        """The fields in which a receipt repeats its request."""
        for complaint in unfaithful_fields(self.params.__pydantic_core_schema__, self.params.__name__):
            raise ActionError(f"action {name}: {complaint}")
        self._check_receipt()

    def _check_receipt(self) -> None:
        message = self.message.__name__
        if self.effect is not None:
            if self.receipt is not None:
                raise ActionError(f"action {self.name}: the provider answers an effect, so leave out receipt=")
        elif (self.receipt is None) != (self.contract.replies is None):
            raise ActionError(f"action {self.name}: give it receipt= and give {message} replies=, or do neither")
        if self.receipt is not None and (missing := self.echoed - _json_names(self.receipt)):
            raise ActionError(
                f"action {self.name}: its receipt must echo {message}, and lacks {', '.join(sorted(missing))}"
            )


def action[P: BaseModel](
    *, group: str, facts: Callable[[P], Facts], receipt: type[Message] | None = None, name: str | None = None
) -> Callable[[Callable[[P], Message]], Action]:
    """Declare an action by the function that turns its parameters into its message. Its docstring describes the tool.

    That function and `facts` must be pure: they run again at approval, and a different result denies the intent.
    """
    return lambda build: Action(build, name or build.__name__, group, facts, receipt)


def check_group(name: str, what: str = "a group") -> str:
    if not _is_name(name):
        raise ActionError(f"{what} is a letter and then up to 63 letters, digits, '_' or '-', not {name!r:.80}")
    return name


def _signature(name: str, build: Callable[..., object]) -> tuple[type[BaseModel], type[Message]]:
    hints = get_type_hints(build)
    match [hints.get(each) for each in (*inspect.signature(build).parameters, "return")]:
        case [type() as params, type() as message] if issubclass(params, BaseModel) and issubclass(message, Message):
            if not inspect.iscoroutinefunction(build):
                return params, message
    raise ActionError(f"action {name} must be a plain `def {name}(params: YourModel) -> YourMessage`")


def _json_names(model: type[Message]) -> frozenset[str]:
    return frozenset(field.serialization_alias or name for name, field in model.model_fields.items())


def _credit_facts(params: CreditRequested) -> Facts:
    return Facts(account=params.account, amount_minor=params.amount_minor, currency=params.currency)


@action(group="credits", facts=_credit_facts, receipt=CreditApplied)
def credit(params: CreditRequested) -> CreditRequested:
    """Add money to an account. The amount is a whole number of minor units: 2500 is 25.00 EUR."""
    return params


class Actions(Mapping[str, Action]):
    """`credit` and the given actions, by name."""

    def __init__(self, actions: Iterable[Action] = ()) -> None:
        self._by_name: dict[str, Action] = {}
        by_type: dict[str, Action] = {}
        for each in (credit, *actions):
            if self._by_name.setdefault(each.name, each) is not each:
                raise ActionError(f"two actions are called {each.name}")
            peer = by_type.setdefault(each.contract.type, each)
            if (peer.message, peer.receipt) != (each.message, each.receipt):
                raise ActionError(
                    f"{each.name} and {peer.name} release one type, so need one message and receipt class"
                )

    @property
    def groups(self) -> list[str]:
        return sorted({each.group for each in self.values()})

    @property
    def group_by_action(self) -> dict[str, str]:
        return {name: action.group for name, action in self.items()}

    def __getitem__(self, name: str) -> Action:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)
