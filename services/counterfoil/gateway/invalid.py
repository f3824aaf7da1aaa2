"""Requests that are no valid proposals. Each is audited, and one may be the repeat of a request that was valid once."""

from collections.abc import Sequence
from secrets import token_hex
from typing import NamedTuple

from counterfoil.gateway import audit
from counterfoil.gateway.acceptance import Accepted, repeat_stage
from counterfoil.gateway.gate import Gateway
from counterfoil.gateway.intents import intent_id, read_intents, sent_digests
from counterfoil.gateway.keys import ApiKey
from counterfoil.gateway.proposals import digest_as_sent
from counterfoil.runtime import transaction


class Failure(NamedTuple):
    key: str | None
    document: object
    fault: str
    """Quotes none of the document's values."""


class Recorded(NamedTuple):
    trace_id: str
    intent: str | None
    """The id of the intent that its key already has."""


async def answer_invalid(
    gateway: Gateway, caller: ApiKey, trace_id: str | None, failures: Sequence[Failure]
) -> list[Accepted | Recorded]:
    """A caller who lost the first answer must not conclude from a 422 that nothing was paid."""
    ids = [None if failure.key is None else intent_id(caller.tenant, failure.key) for failure in failures]
    answers: list[Accepted | Recorded] = []
    rows: list[audit.Row] = []
    async with transaction(gateway.engine) as driver:
        intents = await read_intents(driver, set(filter(None, ids)))
        digests = await sent_digests(driver, intents)
        for id, (key, document, fault) in zip(ids, failures, strict=True):
            intent, digest = intents.get(id or ""), digest_as_sent(document)
            if intent is not None and digests.get(intent.id) == digest:
                rows.append(repeat_stage(caller.tenant, caller.id, intent))
                answers.append(Accepted(intent, replayed=True))
                continue
            about = caller.tenant, trace_id or id or token_hex(16), id
            action = document.get("action") if isinstance(document, dict) else None
            registered_action = action if isinstance(action, str) and action in gateway.actions else None
            received = audit.summarize_request(key, document, digest, {"action": registered_action})
            rows.append((*about, "REQUEST_RECEIVED", caller.id, None, None, received))
            rows.append((*about, "VALIDATION_FAILED", caller.id, None, None, audit.detail_of({"fault": fault})))
            answers.append(Recorded(about[1], None if intent is None else id))
        await audit.record(driver, rows)
    return answers
