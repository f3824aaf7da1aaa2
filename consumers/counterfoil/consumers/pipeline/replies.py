"""Builds the messages that answer an operation. Each has an identity of its own, derived from the request's.

Their `ce_source` is the consumer's `id_scope`, because a CloudEvent's identity includes it and must survive a rename.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from counterfoil.consumers.delivery import Delivery
from counterfoil.consumers.errors import ListenerError
from counterfoil.consumers.pipeline.types import RefusalDetails
from counterfoil.contracts import Conflict, Envelope, Message, Refusal
from counterfoil.contracts.envelope import attributes, seal
from counterfoil.contracts.notices import MAX_REASON_CHARS, notice_data
from counterfoil.runtime import tracing
from counterfoil.runtime.database import storable

_MAX_CODE_CHARS = 200


def build_receipts(id_scope: str, request: Delivery, returned: object, time: str) -> list[Envelope]:
    """Serialize what a listener returned: nothing, a message or several."""
    if returned is None:
        return []
    messages = returned if isinstance(returned, (list, tuple)) else (returned,)
    envelopes = []
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            raise ListenerError(f"a listener returns None, a Message or a list of them, not {type(message).__name__}")
        id = f"{request.id}-{index}"
        envelopes.append(seal(message, id, id_scope, time, request.tenant, id, request.operation))
    return envelopes


def sanitize_refusal(code: str, reason: str) -> RefusalDetails:
    return RefusalDetails(storable(code, _MAX_CODE_CHARS), storable(reason)[:MAX_REASON_CHARS])


def find_refusal_details(replies: Sequence[Envelope]) -> RefusalDetails | None:
    """Return the code and reason of the refusal notice among `replies`, or None if there is no readable one."""
    for reply in filter(is_refusal, replies):
        with suppress(msgspec.DecodeError, UnicodeError):
            notice = msgspec.json.decode(reply.data or b"", type=RefusalDetails)
            return sanitize_refusal(notice.code, notice.reason)
    return None


def build_refusal(
    id_scope: str, request: Delivery, topic: str | None, refusal: RefusalDetails, payload: bytes | None, time: str
) -> Sequence[Envelope]:
    """Return the refusal notice, or nothing if `topic` is None."""
    data = notice_data(refusal.code, refusal.reason, payload)
    return _build_notice(id_scope, request, topic, Refusal.suffix, f"{request.id}-refused", data, time)


def build_conflict(
    id_scope: str, request: Delivery, topic: str | None, fingerprint: bytes, payload: bytes | None, time: str
) -> Sequence[Envelope]:
    """Return the conflict notice, or nothing if `topic` is None."""
    data = notice_data("conflict", "this operation key was already used with another payload", payload)
    id = f"{request.id}-conflict-{fingerprint[-16:].hex()}"
    return _build_notice(id_scope, request, topic, Conflict.suffix, id, data, time)


def get_reply_id(reply: Envelope) -> bytes:
    return reply.attributes.partition(b"\n")[0]


def is_refusal(reply: Envelope) -> bool:
    return get_reply_id(reply).endswith(b"-refused")


def _build_notice(
    id_scope: str, request: Delivery, topic: str | None, suffix: str, id: str, data: bytes, time: str
) -> Sequence[Envelope]:
    if topic is None:
        return ()
    packed = attributes(id, id_scope, request.type + suffix, time, request.tenant, id, request.operation)
    notice = Envelope(topic, request.record.key, data, packed)
    return (tracing.created(notice, tracing.context_in(request.header)) if tracing.is_on() else notice,)
