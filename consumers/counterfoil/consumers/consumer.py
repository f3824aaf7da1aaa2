"""A consumer is a name, which is also its Kafka group, and its listeners."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime, timedelta
from inspect import iscoroutinefunction
from typing import Any, Literal, overload

from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker

from counterfoil.consumers.decoders import CloudEvents, Decoder
from counterfoil.consumers.decoders.neighbours import IGNORED_TYPE, Neighbour
from counterfoil.consumers.delivery import Delivery
from counterfoil.consumers.errors import ListenerError
from counterfoil.consumers.listener import Function, Listener, Policy, Route
from counterfoil.contracts import Message, contract_of
from counterfoil.contracts.names import check_kafka_name, check_name
from counterfoil.runtime.parked import RELAY

Reset = Callable[[AsyncSession], Awaitable[None]]

MAX_CONCURRENCY = 12

# The type's suffix and the operation key of a refusal, a conflict notice or an effect's receipt. The key is
# checked too, because an application's own type can end in the same way.
_NOTICE_SUFFIXES = (".refused", ".conflict", ".applied")
_NOTICE_OPERATION = re.compile(r"[0-9a-f]{32}(?:-refused|-conflict-[0-9a-f]{32}|\.refused|\.applied)")

_DEFAULT_POLICY = Policy()
DEFAULT_DECODER = CloudEvents()


class Consumer:
    """Applies each operation once, however often it is delivered.

    `start` says where a consumer that has never run begins. `retention` lets it forget identities.
    A `projection` emits nothing, and so may be rebuilt. `lifespan` is entered around all its work.
    `concurrency` transactions run at a time, each on its own partitions of one poll.
    `decoder` reads its records. A mapping gives one for each topic that does not hold CloudEvents.
    `ignores` names the types on its topics that it skips, or is "others" for all that have no listener.
    Any other type is parked until a process has its listener.
    `sessionmaker` is the application's own, whose class, events and options each listener's session then has.
    """

    def __init__(
        self,
        name: str,
        *,
        start: Literal["beginning", "now"] | datetime | None = None,
        renamed_from: str | None = None,
        retention: timedelta | None = None,
        projection: bool = False,
        concurrency: int = 1,
        lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
        decoder: Decoder | Mapping[str, Decoder] = DEFAULT_DECODER,
        ignores: Collection[type[Message] | str] | Literal["others"] = (),
        sessionmaker: async_sessionmaker[Any] | None = None,
    ) -> None:
        if check_kafka_name("a consumer's name", name) == RELAY:
            raise ListenerError(f"the name {RELAY!r} is taken: it owns the messages that Kafka refused")
        if start not in (None, "beginning", "now") and not (
            isinstance(start, datetime) and start.utcoffset() is not None
        ):
            raise ListenerError('start must be "beginning", "now" or a datetime with a time zone')
        if retention is not None and retention <= timedelta(0):
            raise ListenerError("retention must be positive; leave it out to keep identities for ever")
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise ListenerError(f"concurrency must be from 1 to {MAX_CONCURRENCY}; for more, run more processes")
        for each in decoder.values() if isinstance(decoder, Mapping) else [decoder]:
            if isinstance(each, type) or not callable(each) or iscoroutinefunction(each):
                raise ListenerError("a decoder is a preset such as CloudEvents(), or a plain function of the record")
        if isinstance(ignores, str | type) and ignores != "others":
            raise ListenerError(f'ignores must be a list of message classes or types, or "others", got {ignores!r}')
        if not isinstance(sessionmaker, async_sessionmaker | None):
            raise ListenerError(f"sessionmaker must be an async_sessionmaker, got {type(sessionmaker).__name__}")
        self.name = name
        self.ignores_others = ignores == "others"
        self.ignored_types = frozenset(
            check_name("a type in ignores", type) if isinstance(type, str) else contract_of(type).type
            for type in (() if self.ignores_others else ignores)
        )
        self.sessionmaker = sessionmaker
        self.decoder = decoder
        self.concurrency = concurrency
        self.start = start
        self.renamed_from = None if renamed_from is None else check_kafka_name("renamed_from", renamed_from)
        self.retention = retention
        self.projection = projection
        self.lifespan = lifespan
        self.routes: dict[tuple[str, str], Route] = {}
        self.dependencies: dict[Any, Any] = {}
        self.reset_function: Reset | None = None

    @overload
    def listener[F: Function](self, function: F, /) -> F: ...

    @overload
    def listener[F: Function](
        self, /, *, policy: Policy = ..., refuses_before_writing: bool = ..., answers: bool | None = ...
    ) -> Callable[[F], F]: ...

    def listener[F: Function](
        self,
        function: F | None = None,
        /,
        *,
        policy: Policy = _DEFAULT_POLICY,
        refuses_before_writing: bool = False,
        answers: bool | None = None,
    ) -> F | Callable[[F], F]:
        """Register a function for the message type of its first parameter.

        When a list listener returns a `Refused`, its writes are undone and it is called again without
        that message. `refuses_before_writing` promises that there is nothing to undo, and saves the call.

        Only a listener that `answers` a request publishes its refusals and conflicts. By default that is one
        whose return annotation has a message on the request's `replies` topic.
        """

        def register(function: F) -> F:
            listener = Listener(function, policy, refuses_before_writing, answers)
            if self.projection and (listener.emits or answers):
                raise ListenerError(f"{self.name} is a projection, so listener {listener.name} may not emit")
            for route in Route.all_of(listener):
                taken = self.routes.setdefault((route.contract.topic, route.contract.type), route)
                if taken is not route:
                    raise ListenerError(
                        f"{route.contract.type} already goes to listener {taken.listener.name}:"
                        " an operation has one outcome in each consumer, so use a second consumer"
                    )
            return function

        return register if function is None else register(function)

    def provide[T](self, annotation: type[T], value: T) -> None:
        """Pass `value` to every listener parameter that has this annotation."""
        self.dependencies[annotation] = value

    def reset(self, function: Reset) -> Reset:
        """Register the function that empties a projection's own tables before a rebuild."""
        if not self.projection:
            raise ListenerError(f"only a projection can be reset: declare Consumer({self.name!r}, projection=True)")
        self.reset_function = function
        return function

    @property
    def topics(self) -> set[str]:
        """The topics that it reads."""
        return {topic for topic, _ in self.routes}

    @property
    def all_topics(self) -> set[str]:
        """The topics that it reads, replies on, or emits to according to its return annotations."""
        written = {contract.topic for route in self.routes.values() for contract in route.listener.emits}
        return self.topics | written | self.reply_topics

    @property
    def reply_topics(self) -> set[str]:
        """The topics on which it answers requests. It reads them after a restart of its database."""
        return {topic for route in self.routes.values() if (topic := self.get_refusal_topic(route))}

    def decoder_of(self, topic: str) -> Decoder:
        return self.decoder.get(topic, DEFAULT_DECODER) if isinstance(self.decoder, Mapping) else self.decoder

    def replies(self, route: Route) -> str | None:
        """Return the topic for the dismissals and conflicts of `route`, or None if it publishes none."""
        return route.contract.replies if route.answers else None

    def get_refusal_topic(self, route: Route) -> str | None:
        """Return the topic for a refusal that the listener itself raises, or None if that is not published.

        Where a request has no reply but a refusal, raising one is the only way to answer it.
        """
        is_only_answer = self.is_answer_undeclared(route) and not route.has_reply_type
        return route.contract.replies if route.answers or is_only_answer else None

    def is_ignored(self, type: str, operation: str) -> bool:
        """Return whether a message that has no listener is skipped, and not parked."""
        if self.ignores_others or type in self.ignored_types or type == IGNORED_TYPE:
            return True
        return type.endswith(_NOTICE_SUFFIXES) and _NOTICE_OPERATION.fullmatch(operation) is not None

    def is_answer_undeclared(self, route: Route) -> bool:
        """Return whether `route` takes a request, and is taken for an observer of it only by default."""
        is_request = route.contract.replies is not None
        return is_request and not (self.projection or route.answers) and route.listener.answers is None

    def list_undeclared_answers(self) -> list[str]:
        """Return one line of advice for each listener for which `is_answer_undeclared`."""
        return [
            f"listener {route.listener.name} returns no message on {route.contract.replies}, so it publishes no"
            f" {'conflict or dismissal' if self.get_refusal_topic(route) else 'refusal'} of {route.contract.type}:"
            " declare answers=True if it answers that request, or answers=False"
            for route in self.routes.values()
            if self.is_answer_undeclared(route)
        ]

    def check(self) -> None:
        """Raise `ListenerError` for what would otherwise fail on the first message."""
        if not self.routes:
            raise ListenerError(f"consumer {self.name} has no listener")
        if isinstance(self.decoder, Mapping) and (unread := self.decoder.keys() - self.topics):
            raise ListenerError(f"consumer {self.name} has a decoder for {min(unread)}, but no listener on that topic")
        if contradicted := self.ignored_types.intersection(type for _, type in self.routes):
            raise ListenerError(f"consumer {self.name} has a listener for {min(contradicted)}, which is in ignores")
        if self.sessionmaker is not None and self.sessionmaker.kw.get("binds"):
            raise ListenerError("sessionmaker has binds=, but a listener's writes must all be in one transaction")
        for route in self.routes.values():
            contract, decoder = route.contract, self.decoder_of(route.contract.topic)
            if isinstance(decoder, Neighbour) and not (contract.tombstone or decoder.gives(contract.type)):
                raise ListenerError(
                    f"listener {route.listener.name} would never be called: the decoder of {contract.topic} gives no"
                    f" {contract.type}. Map a name to {route.model.__name__}, or pass decoder={{topic: decoder}}"
                )
            for name, annotation in route.listener.needs.items():
                if annotation not in (AsyncSession, Delivery, list[Delivery], *self.dependencies):
                    raise ListenerError(
                        f"nothing provides {name!r} of listener {route.listener.name}:"
                        f" call provide({getattr(annotation, '__name__', annotation)}, ...) on its consumer"
                    )
