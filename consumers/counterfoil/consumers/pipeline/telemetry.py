"""Stage 8: logs and spans. `process` is the span of a listener call, and `settle` covers what a call does not show."""

import logging
from collections.abc import Awaitable, Sequence

from opentelemetry.trace import SpanKind

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.errors import Refused
from counterfoil.consumers.pipeline.types import Completed, DecodedMessage, Failure, TransactionAbortedError, WriteSet
from counterfoil.contracts import Envelope
from counterfoil.runtime import redact, tracing

log = logging.getLogger("counterfoil.consumer")

type Answers = list[list[Envelope] | Refused]


async def trace_call(group_id: str, group: Sequence[DecodedMessage], call: Awaitable[Answers]) -> Answers:
    """Await `call` in a span for each message. Each message's receipts continue its own trace."""
    members = [_build_span_info("process", group_id, message) for message in group]
    with tracing.working_on(members, "process", SpanKind.CONSUMER, expected=(Refused,)) as spans:
        try:
            answers = await call
        except Refused:
            if len(spans) == 1:
                spans[0].set_attribute(tracing.OUTCOME, "refused")
            raise
        for span, answer in zip(spans, answers, strict=True):
            if isinstance(answer, Refused):
                span.set_attribute(tracing.OUTCOME, "refused")
            else:
                answer[:] = [tracing.created(receipt, span.get_span_context()) for receipt in answer]
        return answers


def report_outcomes(consumer: Consumer, group_id: str, write_set: WriteSet) -> None:
    """Report a committed transaction. Identities and causes only: an exception's text can quote the payload."""
    consumer_name = consumer.name
    if tracing.is_on():
        for message in write_set.duplicates:
            _trace_outcome(group_id, message, "duplicate", None)
        for message in write_set.conflicts:
            _trace_outcome(group_id, message, "conflicting", "conflict")
        for message, attempt in write_set.parked_messages:
            _trace_outcome(group_id, message, "parked", None if attempt is None else attempt.cause)
    for message, attempt in write_set.parked_messages:
        if attempt is not None:
            state = "is a dead letter" if attempt.retry_in_s is None else "will be retried"
            log_warning(consumer_name, message, f"{state} after attempt {attempt.attempts}: {attempt.cause}")
    for message in write_set.conflicts:
        log_warning(consumer_name, message, "arrived again with another payload, which was not applied")
    for message, result in write_set.refusals:
        _log_refusal(consumer, message, result)


def report_abort(consumer_name: str, error: TransactionAbortedError) -> None:
    """Log a transient abort, which uses no attempt and so is not reported with the outcomes."""
    if error.is_transient and isinstance(error.result, Failure):
        event = f"was in a call that aborted its transaction, which will be repeated: {error.result.cause}"
        log_warning(consumer_name, error.suspects[0], event)


def log_warning(consumer_name: str, message: DecodedMessage, event: str) -> None:
    _log_event(logging.WARNING, consumer_name, message, event)


def _log_refusal(consumer: Consumer, message: DecodedMessage, result: Completed) -> None:
    """Log the code, and never the reason. It is a warning if no notice tells the sender."""
    level = logging.INFO if result.replies else logging.WARNING
    if not log.isEnabledFor(level):
        return
    event = "was refused" if result.refusal is None else f"was refused with code {redact(result.refusal.code)!r}"
    if not result.replies:
        event += ", and no refusal was published"
        if message.route is not None and consumer.is_answer_undeclared(message.route):
            event += ": see answers= of its listener"
    _log_event(level, consumer.name, message, event)


def _log_event(level: int, consumer_name: str, message: DecodedMessage, event: str) -> None:
    log.log(
        level,
        "%s: %r %r of %r %s",
        consumer_name,
        redact(message.type),
        redact(message.operation),
        redact(message.tenant),
        event,
        extra=message.build_log_subject(consumer_name).fields(),
    )


def _trace_outcome(group_id: str, message: DecodedMessage, outcome: str, cause: str | None) -> None:
    parent, attributes = _build_span_info("settle", group_id, message)
    attributes[tracing.OUTCOME] = outcome
    span = tracing.start(f"settle {message.record.topic}", SpanKind.CLIENT, parent, attributes, [parent])
    if cause is not None:
        tracing.fail(span, cause)
    span.end()


def _build_span_info(operation: str, group_id: str, message: DecodedMessage) -> tracing.Member:
    record = message.record
    coordinates: tracing.Attributes = {
        "messaging.consumer.group.name": group_id,
        "messaging.destination.partition.id": str(record.partition),
        "messaging.kafka.offset": record.offset,
        "counterfoil.attempt": message.attempt,
    }
    identity = tracing.identity(message.tenant, message.type, message.operation)
    return tracing.Member(
        tracing.context_in(message.header), tracing.messaging(operation, record.topic) | coordinates | identity
    )
