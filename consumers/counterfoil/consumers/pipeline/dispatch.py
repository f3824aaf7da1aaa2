"""Stage 5: gives new operations to their listeners in order, and blocks each key that has a failure."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.errors import Refused
from counterfoil.consumers.listener import Listener
from counterfoil.consumers.pipeline.decode import build_unreadable_failure
from counterfoil.consumers.pipeline.failures import build_failure
from counterfoil.consumers.pipeline.invoker import ListenerInvoker, SingleCallRequiredError
from counterfoil.consumers.pipeline.replies import build_refusal, get_reply_id, sanitize_refusal
from counterfoil.consumers.pipeline.types import (
    UNREADABLE,
    Blocked,
    Completed,
    DecodedMessage,
    DispatchResult,
    Failed,
    Failure,
    InboxSnapshot,
    New,
    TransactionAbortedError,
)
from counterfoil.contracts import Envelope, Message, Unreadable

# Slow listeners commit sooner, so that locks are short and a shutdown does not wait.
TRANSACTION_BUDGET_S = 1

type Group = list[DecodedMessage]


class MessageDispatcher:
    """Dispatches the new messages of one transaction.

    `known_results` holds, by id, the outcomes of calls that aborted an earlier transaction.
    `single_call_listeners` are list listeners that get one message in each call. The dispatcher adds to it.
    """

    def __init__(
        self,
        consumer: Consumer,
        id_scope: str,
        snapshot: InboxSnapshot,
        known_results: Mapping[str, Failure | Refused],
        single_call_listeners: set[Listener],
        time: str,
    ) -> None:
        self._consumer = consumer
        self._id_scope = id_scope
        self._published_replies = snapshot.published_replies
        self._blocked_keys = set(snapshot.blocked_keys)
        self._single_call_listeners = single_call_listeners
        self._time = time
        self._known_results: dict[str, Failure | Refused] = {}
        for id, result in known_results.items():
            self._record_result(id, result)
        self._unused_models: dict[str, Message] = {}
        self._results: dict[str, Completed | Failed | Blocked] = {}
        self._called: list[DecodedMessage] = []

    async def dispatch_messages(self, new: Sequence[New], invoker: ListenerInvoker) -> DispatchResult:
        """Call the listeners until every message has a result, or the transaction is full.

        Raises `TransactionAbortedError` if a call cannot be undone.
        """
        clock = asyncio.get_running_loop().time
        started_at = clock()
        deadline = started_at + TRANSACTION_BUDGET_S
        groups = deque(self._group_messages(new))
        while groups:
            # The first message needs a result, or the next transaction would start just where this one did.
            if new[0].message.id in self._results and (invoker.is_full or clock() > deadline):
                break
            if not (group := self._park_blocked(groups.popleft())):
                continue
            repeats = await self._call_group(invoker, group, groups[0] if groups else None)
            if repeats and len(group) > 1 and new[0].message.id not in self._results:
                _check_repeat_time(group, clock() - started_at)
            groups.extendleft(reversed(repeats))
        await invoker.finish_calls()
        return DispatchResult(self._results, groups[0][0] if groups else None, self._called)

    def preview_messages(self, new: Sequence[New]) -> DispatchResult:
        """Return the results of a dry run, in which every message that a listener would get counts as applied."""
        for group in self._group_messages(new):
            self._results.update((message.id, Completed("applied")) for message in self._park_blocked(group))
        return DispatchResult(self._results, None, ())

    def _group_messages(self, new: Sequence[New]) -> list[Group]:
        """Return runs of messages for a list listener. All others, and every known failure, stand alone."""
        groups: list[Group] = []
        open_listener: Listener | None = None
        for item in new:
            listener = self._validate_message(item)
            if listener is not None and listener is open_listener:
                groups[-1].append(item.message)
                continue
            groups.append([item.message])
            takes_run = listener is not None and listener.takes_list and listener not in self._single_call_listeners
            open_listener = listener if takes_run else None
        return groups

    def _validate_message(self, item: New) -> Listener | None:
        """Return the message's listener, or None if it is known to fail."""
        message = item.message
        if item.failure is not None:
            self._known_results[message.id] = item.failure
        elif not (self._known_results and isinstance(self._known_results.get(message.id), Failure)):
            assert message.route is not None
            try:
                self._unused_models[message.id] = _parse_model(message)
                return message.route.listener
            except Unreadable as error:
                self._known_results[message.id] = build_unreadable_failure(error)
            except Exception as error:
                # A model's own validator can raise anything.
                self._known_results[message.id] = Failure(UNREADABLE, build_failure(error).detail)
        return None

    def _park_blocked(self, group: Group) -> Group:
        """Give a result to each message that is blocked or known to fail, and return the others."""
        if not (self._blocked_keys or self._known_results):
            return group
        callable_messages = []
        for message in group:
            known = self._known_results.get(message.id)
            failure = known if isinstance(known, Failure) else None
            if self._blocked_keys and message.compute_ordering_key(self._id_scope) in self._blocked_keys:
                self._results[message.id] = Blocked(None if failure is None else failure.cause)
            elif failure is not None:
                self._results[message.id] = Failed(failure)
                self._blocked_keys.add(message.compute_ordering_key(self._id_scope))
            else:
                callable_messages.append(message)
        return callable_messages

    async def _call_group(self, invoker: ListenerInvoker, group: Group, next_group: Group | None) -> Sequence[Group]:
        """Give every message of `group` a result, or return the groups to try instead."""
        assert group[0].route is not None
        listener, known = group[0].route.listener, self._known_results
        pending = [message for message in group if message.id not in known] if known else group
        if not pending:
            self._results |= (results := {message.id: self._complete(message, known[message.id]) for message in group})
            await invoker.write_replies([reply for result in results.values() for reply in result.replies])
            return []
        await invoker.begin_call(pending)
        try:
            # A call can mutate its models, so each is passed to one call only.
            unused = self._unused_models
            models = [unused.pop(message.id) if message.id in unused else _parse_model(message) for message in pending]
            returned = await invoker.call_listener(listener, pending, models)
            answers = dict(zip([message.id for message in pending], returned, strict=True))
            refusals = {id: answer for id, answer in answers.items() if isinstance(answer, Refused)}
            if refusals and not (
                listener.refuses_before_writing and refusals.keys().isdisjoint(self._published_replies)
            ):
                await invoker.undo_call()
                # A failure blocks its key, so the refusals after it are not final yet.
                for id, refusal in refusals.items():
                    self._record_result(id, refusal)
                    if isinstance(known[id], Failure):
                        break
                return self._split_at_failures(group)
            if known or refusals or self._published_replies:
                results = {m.id: self._complete(m, answers[m.id] if m.id in answers else known[m.id]) for m in group}
            else:
                results = {id: Completed("applied", answer) for id, answer in answers.items() if type(answer) is list}
            await invoker.keep_call(next_group)
        except SingleCallRequiredError:
            await invoker.undo_call()
            self._single_call_listeners.add(listener)
            return [[message] for message in group]
        except (Exception, asyncio.CancelledError) as error:
            result = await invoker.handle_listener_error(listener, pending, error)
            if len(group) > 1:
                return [group[: len(group) // 2], group[len(group) // 2 :]]
            self._record_result(group[0].id, result)
            return [group]
        await invoker.write_replies([reply for result in results.values() for reply in result.replies])
        self._results |= results
        self._called += pending
        return []

    def _split_at_failures(self, group: Group) -> list[Group]:
        """Return the same messages in order, with each known failure in a group of its own."""
        groups: list[Group] = [[]]
        for message in group:
            if isinstance(self._known_results.get(message.id), Failure):
                groups += [message], []
            else:
                groups[-1].append(message)
        return [part for part in groups if part]

    def _record_result(self, id: str, result: Failure | Refused) -> None:
        """Record the result of a call that was undone."""
        if isinstance(result, Refused) and id in self._published_replies:
            detail = (
                "its success was published before the database was restored, and the listener now refuses it"
                f" ({result.code}: {result.reason}). Restore what the listener needs, then retry it"
            )
            result = Failure("published_outcome_differs", detail, retriable=False)
        self._known_results[id] = result

    def _complete(self, message: DecodedMessage, answer: list[Envelope] | Refused | Failure) -> Completed:
        if isinstance(answer, list):
            if self._published_replies and (published := self._published_replies.get(message.id)):
                answer = list({get_reply_id(reply): reply for reply in (*answer, *published)}.values())
            return Completed("applied", answer)
        assert isinstance(answer, Refused) and message.route is not None
        topic = self._consumer.get_refusal_topic(message.route)
        refusal = sanitize_refusal(answer.code, answer.reason)
        notices = build_refusal(self._id_scope, message, topic, refusal, message.data, self._time)
        return Completed("refused", notices, refusal)


def _check_repeat_time(group: Group, elapsed_s: float) -> None:
    """Leave further bisection of `group` to later transactions, once its calls have taken a listener's timeout.

    The supervisor would otherwise cancel the step, and the next one would start with the same group.
    """
    assert group[0].route is not None
    if elapsed_s > group[0].route.listener.policy.deadline_s:
        raise TransactionAbortedError(group, Failure("timeout", f"repeated calls took {elapsed_s:.0f} s"))


def find_readable_payload(message: DecodedMessage) -> bytes | None:
    """Return the message's JSON if its model accepts it, so that a notice can include a copy."""
    if message.route is not None and message.failure is None:
        with suppress(Exception):
            _parse_model(message)
            return message.data
    return None


def _parse_model(message: DecodedMessage) -> Message:
    assert message.route is not None and message.data is not None
    return message.route.model.from_wire(message.data)
