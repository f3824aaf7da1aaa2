"""A provider is the code that calls one outside system. An effect's type picks among what was registered here."""

import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar, get_type_hints

from pydantic import BaseModel

from counterfoil.consumers.effects.declaration import Effect
from counterfoil.consumers.effects.desk import MAX_CLAIM, Task
from counterfoil.consumers.effects.outcomes import (
    Applied,
    CommonOutcome,
    Indeterminate,
    NotApplied,
    Outcome,
    Result,
    Unknown,
)
from counterfoil.consumers.effects.send_log_topic import SEND_LOG_TOPIC
from counterfoil.consumers.errors import ListenerError, Refused
from counterfoil.contracts import Unreadable, check_name, contract_of

E = TypeVar("E", bound=Effect)
R = TypeVar("R", bound=Result | CommonOutcome)
F = TypeVar("F", bound=CommonOutcome | NotApplied | Indeterminate)


@dataclass(frozen=True, slots=True)
class Attempt:
    key: str
    """Give this to the provider as its idempotency key. It is the same on every attempt."""
    number: int
    tenant: str
    operation: str
    first_sent_at: datetime
    deadline_at: datetime
    """By the database's clock. A provider that takes a deadline can then refuse a request that comes late."""


Function = Callable[[Any, Attempt], Awaitable[Any]]


class Provider:
    """The calls and look-ups of one external system. `lifespan` is entered around all of them.

    In each process, at most `concurrency` are in flight, and at most `max_per_second` start in any second.
    """

    def __init__(
        self,
        name: str,
        *,
        concurrency: int = 20,
        max_per_second: float | None = None,
        lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> None:
        if not 1 <= concurrency <= MAX_CLAIM:
            raise ListenerError(f"concurrency must be from 1 to {MAX_CLAIM}; for more, run more processes")
        if max_per_second is not None and not 0 < max_per_second < math.inf:
            raise ListenerError(f"max_per_second must be a finite number greater than 0, got {max_per_second}")
        self.name = check_name("a provider's name", name)
        self.concurrency = concurrency
        self.max_per_second = max_per_second
        self.lifespan = lifespan
        self.calls: dict[str, tuple[type[Effect], Function]] = {}
        self._look_ups: dict[str, tuple[type[Effect], Function]] = {}

    def call(self, function: Callable[[E, Attempt], Awaitable[R]]) -> Callable[[E, Attempt], Awaitable[R]]:
        """Register what sends an effect once, with no retries of its own.

        Return a result if it was applied, or an outcome such as `Pending` or `NotSent`. Raise `Refused` only for the
        provider's explicit no: any other exception is unknown.
        """
        _register(self.calls, function)
        return function

    def look_up(self, function: Callable[[E, Attempt], Awaitable[F]]) -> Callable[[E, Attempt], Awaitable[F]]:
        """Register what asks the provider, without changing anything, what became of a key."""
        _register(self._look_ups, function)
        return function

    @property
    def all_topics(self) -> set[str]:
        return {SEND_LOG_TOPIC} | {topic for model, _ in self.calls.values() if (topic := contract_of(model).replies)}

    def check(self) -> None:
        if not self.calls or self._look_ups.keys() - self.calls.keys():
            raise ListenerError(f"provider {self.name} needs a @call, and one for every effect that has a @look_up")

    async def perform(self, task: Task) -> Outcome:
        """Whatever this raises leaves the outcome unknown."""
        registered = (self.calls if task.kind == "call" else self._look_ups).get(task.type)
        if registered is None:
            return Indeterminate("it has no look-up")
        model, function = registered
        attempt = Attempt(task.id, task.attempt, task.tenant, task.operation, task.first_sent_at, task.deadline_at)
        try:
            effect = model.from_wire(bytes(task.request))
        except Unreadable as error:
            return Refused(str(error), code="unreadable") if task.kind == "call" else Indeterminate(str(error))
        try:
            answer = await function(effect, attempt)
        except Refused as refusal:
            answer = refusal
        return _of_call(answer) if task.kind == "call" else _of_look_up(answer)


def _of_call(answer: Any) -> Outcome:
    if isinstance(answer, CommonOutcome | Refused):
        return answer
    if answer is None or isinstance(answer, BaseModel | Mapping):
        return Applied(answer)
    # Such as False, an HTTP response that nobody checked, or a coroutine that nobody awaited.
    return Unknown(f"the call returned {type(answer).__name__}, which is no result")


def _of_look_up(answer: Any) -> Outcome:
    if isinstance(answer, CommonOutcome | NotApplied | Indeterminate):
        return answer
    return Indeterminate(f"the look-up gave {type(answer).__name__}, which is not an outcome of a look-up")


def _register(functions: dict[str, tuple[type[Effect], Function]], function: Function) -> None:
    parameters = list(inspect.signature(function).parameters)
    model = get_type_hints(function).get(parameters[0]) if len(parameters) == 2 else None
    if not (inspect.iscoroutinefunction(function) and isinstance(model, type) and issubclass(model, Effect)):
        raise ListenerError(f"{function.__name__} must be an `async def` of (effect: YourEffect, attempt: Attempt)")
    if functions.setdefault(contract_of(model).type, (model, function))[1] is not function:
        raise ListenerError(f"{model.__name__} already has such a function")
