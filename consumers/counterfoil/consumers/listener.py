"""Reads a listener function's signature: what it takes, what it needs, what it emits."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args, get_origin, get_type_hints

from counterfoil.consumers.delivery import Delivery
from counterfoil.consumers.errors import ListenerError
from counterfoil.contracts import Contract, Message, contract_of
from counterfoil.contracts.message import descendants
from counterfoil.contracts.notices import Answer

Function = Callable[..., Awaitable[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """How a listener's failures are treated."""

    attempts: int = 10
    deadline_s: float = 30
    first_retry_s: float = 0.5
    longest_retry_s: float = 300
    never_retry: tuple[type[BaseException], ...] = ()
    ordered: bool = True
    """False lets later messages of a key pass a failed one."""

    def __post_init__(self) -> None:
        if self.attempts < 1:
            raise ListenerError(f"attempts must be at least 1, got {self.attempts}")
        if not 0 < self.deadline_s <= 3600:
            raise ListenerError(f"deadline_s must be above 0 and at most 3600, got {self.deadline_s}")
        if not 0 < self.first_retry_s <= self.longest_retry_s <= 86_400 * 30:
            raise ListenerError("first_retry_s must be above 0, and longest_retry_s from there to 30 days")
        try:
            isinstance(None, self.never_retry)
        except TypeError:
            raise ListenerError(f"never_retry must be a tuple of exception classes, got {self.never_retry!r}") from None


class Listener:
    def __init__(self, function: Function, policy: Policy, refuses_before_writing: bool, answers: bool | None) -> None:
        self.function = function
        self.name: str = function.__name__
        self.policy = policy
        self.refuses_before_writing = refuses_before_writing
        self.answers = answers
        if not inspect.iscoroutinefunction(function):
            raise ListenerError(f"listener {self.name} must be an `async def`")
        hints = get_type_hints(function)
        parameters = list(inspect.signature(function).parameters)
        if untyped := [name for name in parameters if name not in hints]:
            raise ListenerError(f"listener {self.name} needs a type annotation on {', '.join(untyped)}")

        subject = hints[parameters[0]] if parameters else None
        self.takes_list = get_origin(subject) is list
        self.models = list(_messages_in(subject))
        if not self.models:
            raise ListenerError(f"the first parameter of listener {self.name} must be a Message or a list of them")
        self.needs: dict[str, Any] = {name: hints[name] for name in parameters[1:]}
        wrong, right = (Delivery, "list[Delivery]") if self.takes_list else (list[Delivery], "Delivery")
        if wrong in self.needs.values():
            raise ListenerError(f"listener {self.name} must ask for its context as {right}")
        self.emits: list[Contract] = [
            model.__contract__ for model in _messages_in(hints.get("return")) if model.__contract__
        ]


@dataclass(frozen=True)
class Route:
    """One message type, and the listener that takes it."""

    model: type[Message]
    contract: Contract
    listener: Listener
    answers: bool
    """Whether this listener's outcome is the request's outcome, so that all notices are published."""

    @cached_property
    def has_reply_type(self) -> bool:
        """Whether a message is declared on the request's `replies` topic. Whoever returns it answers the request."""
        contracts = (model.__contract__ for model in descendants() if not issubclass(model, Answer))
        return any(contract is not None and contract.topic == self.contract.replies for contract in contracts)

    @classmethod
    def all_of(cls, listener: Listener) -> list[Route]:
        emitted_topics = {contract.topic for contract in listener.emits}
        routes = []
        for model in listener.models:
            contract = contract_of(model)
            answers = contract.replies in emitted_topics if listener.answers is None else listener.answers
            routes.append(cls(model, contract, listener, answers))
        return routes


def _messages_in(annotation: Any) -> Iterator[type[Message]]:
    if isinstance(annotation, type) and issubclass(annotation, Message):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from _messages_in(argument)
