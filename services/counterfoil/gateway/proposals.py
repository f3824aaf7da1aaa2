"""Reads a caller's document into all that deciding and releasing it will need. No I/O."""

import logging
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from itertools import islice
from traceback import format_tb
from typing import Any

import msgspec
from opentelemetry.trace import SpanContext
from pydantic import TypeAdapter, ValidationError

from counterfoil.consumers.effects import effect_id
from counterfoil.contracts import ContractError, Envelope, event_time, fingerprint, seal
from counterfoil.contracts.codec import get_codec
from counterfoil.gateway.actions import Action, ActionError, Actions
from counterfoil.gateway.audit import MAX_FIELD_CHARS, summarize_request
from counterfoil.gateway.intents import intent_id
from counterfoil.gateway.keys import ApiKey
from counterfoil.gateway.policy import Case
from counterfoil.gateway.schemas import Evidence, proposal_model
from counterfoil.runtime import redact, redact_text
from counterfoil.runtime.logs import Subject

log = logging.getLogger("counterfoil.gateway")

OVERSEER = "gateway"
MAX_PROPOSAL_BYTES = 64 * 1024
MAX_FAULTS = 20
_MAX_LISTED_ERRORS = 2000
_ESSENTIAL_BYTES = 32

_sorted_json = msgspec.json.Encoder(order="sorted").encode
_write_evidence = TypeAdapter(tuple[Evidence, ...]).dump_json


class Invalid(Exception):
    """Names the fields at fault. A user's validator can quote a value, so the audit gets `discreet`."""

    def __init__(self, *faults: tuple[str, str], discreet: str | None = None) -> None:
        super().__init__("; ".join(f"{field}: {message}" for field, message in faults))
        self.fields = [field for field, _ in faults]
        self.discreet = discreet or str(self)

    @classmethod
    def from_validation_error(cls, error: ValidationError, within: tuple[str, ...] = ()) -> Invalid:
        # errors() builds a dict for every error, which can take hundreds of times the size of the input.
        if (error_count := error.error_count()) > _MAX_LISTED_ERRORS:
            return cls((".".join(within) or "body", f"has {error_count:,} invalid or unknown fields"))
        return cls.of(error.errors(include_url=False, include_input=False), within)

    @classmethod
    def of(cls, errors: Iterable[Mapping[str, Any]], within: tuple[str, ...] = ()) -> Invalid:
        """From pydantic's errors."""
        named = [((*within, *error["loc"]), error) for error in islice(errors, MAX_FAULTS)]
        return cls(
            *((_format_path(path), error["msg"].removeprefix("Value error, ")) for path, error in named),
            # Below a parameter's name, a path can contain the keys of a mapping, which are the caller's data.
            discreet="; ".join(
                f"{_format_path(path[:2] if path[:1] == ('params',) else path)}: {error['type']}"
                for path, error in named
            ),
        )


def _format_path(path: Iterable[object]) -> str:
    return ".".join(map(str, path))[:MAX_FIELD_CHARS] or "body"


def digest_as_sent(document: object) -> bytes | None:
    try:
        return sha256(_sorted_json(document)).digest()[:16]
    except UnicodeEncodeError:
        return None


class Proposal(msgspec.Struct, gc=False):
    id: str
    key: str
    proposer: str
    """The id of the caller's API key."""
    trace_id: str
    audited: str
    """What the caller sent, as the audit may keep it."""
    action: Action
    params: bytes
    prompt_revision: str | None
    evidence: bytes | None
    case: Case
    message: Envelope
    fingerprint: bytes
    sent: bytes
    span: SpanContext | None
    """Of the request that brought it. None for a stored intent that is read again."""

    @property
    def effect_id(self) -> str | None:
        if self.action.effect is None:
            return None
        return effect_id(self.case.tenant, self.action.contract.type, self.key, OVERSEER)

    def digest(self) -> bytes:
        """Of everything that an approval rests on."""
        case = self.case
        facts = case.action, case.group, case.account, case.amount_minor, case.currency, case.labels, case.reference
        message = self.message.topic, self.message.key, self.action.contract.type, self.fingerprint
        given = msgspec.Raw(self.params), msgspec.Raw(self.evidence or b"null")
        return fingerprint(msgspec.json.encode([facts, message, given]))


def essential_fingerprint(action: Action, data: bytes) -> bytes:
    return fingerprint(data, action.contract.incidental)[:_ESSENTIAL_BYTES]


class ProposalReader:
    """For one request. Without a `trace_id`, each intent's own id serves as one."""

    def __init__(
        self, actions: Actions, caller: ApiKey, trace_id: str | None = None, span: SpanContext | None = None
    ) -> None:
        self._actions = actions
        self._caller = caller
        self._trace_id = trace_id
        self._span = span
        self._time = event_time(datetime.now(UTC))

    def read(self, key: str, document: object) -> Proposal:
        """Raises `Invalid`."""
        if not isinstance(document, dict):
            raise Invalid(("body", "must be an object"))
        name = document.get("action")
        if not isinstance(name, str) or (action := self._actions.get(name)) is None:
            raise Invalid(("action", f"must be one of {', '.join(self._actions)}"))
        try:
            data = msgspec.json.encode(_with_reference(action, document))
        except UnicodeEncodeError:
            raise Invalid(("body", "holds half of a surrogate pair, which is not text")) from None
        if len(data) > MAX_PROPOSAL_BYTES:
            raise Invalid(("body", f"a proposal is at most {MAX_PROPOSAL_BYTES:,} bytes"))
        within: tuple[str, ...] = ()
        try:
            # As JSON and strictly, whatever the user's model allows: "2500" is no amount, and a typo is no default.
            valid = proposal_model(action).__pydantic_validator__.validate_json(data, strict=True, extra="forbid")
            within = ("params",)
            return self._prepare(key, document, action, valid)
        except Invalid:
            raise
        except ValidationError as error:
            raise Invalid.from_validation_error(error, within) from None
        except (ContractError, ActionError) as error:
            raise Invalid(("params", str(error)), discreet=f"params: {type(error).__name__}") from None
        except Exception as error:
            # Its text can quote the parameters.
            frames = "".join(format_tb(error.__traceback__))
            about = Subject(None, self._caller.tenant, action.contract.type, key).fields()
            about |= {"trace_id": self._trace_id} if self._trace_id else {}
            log.error("action %s raised %s\n%s", name, type(error).__name__, frames, extra=about)
            raise Invalid(("params", f"the action's own code raised {type(error).__name__} on these")) from None

    def _prepare(self, key: str, document: object, action: Action, valid: Any) -> Proposal:
        caller, params = self._caller, valid.params
        id = intent_id(caller.tenant, key)
        facts, message = action.facts(params), action.build(params)
        if type(message) is not action.message:
            raise ActionError(f"action {action.name} returned {type(message).__name__}, not what it declares")
        sealed = seal(message, id, "gateway", self._time, caller.tenant, key)
        if sealed.data is None:
            raise ActionError(f"action {action.name} releases a tombstone, which no receipt could echo")
        case = Case(
            action=action.name,
            group=action.group,
            tenant=caller.tenant,
            proposer=caller.principal,
            model=valid.model,
            reference=_reference(params.reference) if action.takes_reference else valid.reference,
            account=facts.account,
            amount_minor=facts.amount_minor,
            currency=facts.currency,
            labels=facts.labels,
        )
        evidence = None
        if valid.evidence:
            evidence = _write_evidence(valid.evidence)
            case.valid_until = min(filter(None, (each.valid_until for each in valid.evidence)), default=None)
        written = sealed.data if message is params else get_codec(action.params).serialize_model(params)
        sent = digest_as_sent(document)
        audited = summarize_request(key, document, sent, _redact_facts(case, valid.prompt_revision))
        return Proposal(
            *(id, key, caller.id, self._trace_id or id, audited, action, written, valid.prompt_revision, evidence),
            *(case, sealed, essential_fingerprint(action, sealed.data), sent or b"", self._span),
        )


def _redact_facts(case: Case, prompt_revision: str | None) -> dict[str, object]:
    """Return the values of a proposal that the audit stores, with their free text redacted."""
    facts: dict[str, object] = {"action": case.action}
    if case.account is not None:
        facts["account"] = redact_text(case.account)
    if case.amount_minor is not None:
        facts["amount_minor"], facts["currency"] = case.amount_minor, case.currency
    if case.labels:
        facts["labels"] = redact(case.labels)
    if case.model is not None:
        facts["model"] = redact_text(case.model)
    if prompt_revision is not None:
        facts["prompt_revision"] = redact_text(prompt_revision)
    return facts


def _with_reference(action: Action, document: dict[str, Any]) -> dict[str, Any]:
    """An action's own `reference` parameter and the proposal's are one thing."""
    reference, params = document.get("reference"), document.get("params")
    if reference is None or not action.takes_reference or not isinstance(params, dict):
        return document
    if params.get("reference") not in (None, reference):
        raise Invalid(("reference", "differs from params.reference"))
    return document | {"params": params | {"reference": reference}}


def _reference(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not 0 < len(value) <= 255 or "\0" in value:
        raise Invalid(("params.reference", "must be text of 1 to 255 characters"))
    return value
