"""CloudEvents 1.0 in Kafka's binary mode, written and read."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import msgspec

from counterfoil.contracts.codec import get_codec
from counterfoil.contracts.errors import ContractError, Unreadable
from counterfoil.contracts.message import Message, Tombstone, contract_of, key_of

# With its framing, a message this large fits a broker's default limit of 1,048,588 bytes.
MAX_MESSAGE_BYTES = 1_000_000
MAX_ATTRIBUTE_CHARS = 1024

Headers = Sequence[tuple[str, bytes | None]]

_SPEC_VERSION = ("ce_specversion", b"1.0")
_CONTENT_TYPE = ("content-type", b"application/json")
_ATTRIBUTE_HEADERS = ("ce_id", "ce_source", "ce_type", "ce_time", "ce_tenant", "ce_operation", "ce_inreplyto")
TRACE_HEADERS = ("traceparent", "tracestate")
# Packed after the six that every message has. An empty line stands for an absent one.
_OPTIONAL_HEADERS = ("ce_inreplyto", *TRACE_HEADERS)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Envelope(msgspec.Struct, array_like=True, gc=False):
    """A message ready for Kafka, as the outbox and the inbox store it."""

    topic: str
    key: bytes | None
    data: bytes | None
    """None for a tombstone."""
    attributes: bytes
    """The values of the CloudEvents and trace headers, one a line. One column costs the relay less than seven."""


def event_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def attributes(
    id: str, source: str, type: str, time: str, tenant: str, operation: str, in_reply_to: str | None = None
) -> bytes:
    """Pack names that have been checked already."""
    last = "" if in_reply_to is None else "\n" + in_reply_to
    return f"{id}\n{source}\n{type}\n{time}\n{tenant}\n{operation}{last}".encode()


def headers_of(packed_attributes: bytes) -> list[tuple[str, bytes]]:
    # Spelt out, because the relay spends more time here than anywhere else, and zip() takes twice as long.
    values = packed_attributes.split(b"\n")
    if (count := len(values)) < 6:
        # An outbox row written by hand. It goes out, to be one dead letter and not the end of the relay.
        values += [b""] * (6 - count)
    headers = [
        _SPEC_VERSION,
        _CONTENT_TYPE,
        ("ce_id", values[0]),
        ("ce_source", values[1]),
        ("ce_type", values[2]),
        ("ce_time", values[3]),
        ("ce_tenant", values[4]),
        ("ce_operation", values[5]),
    ]
    if count > 6:
        if count == 7:
            headers.append(("ce_inreplyto", values[6]))
        else:
            headers += [header for header in zip(_OPTIONAL_HEADERS, values[6:], strict=False) if header[1]]
    return headers


def attributes_of(headers: Headers) -> bytes:
    """The inverse of `headers_of`."""
    by_name = dict(headers)
    return b"\n".join(by_name.get(name) or b"" for name in (*_ATTRIBUTE_HEADERS, *TRACE_HEADERS)).rstrip(b"\n")


def with_trace(packed_attributes: bytes, trace: Mapping[str, str]) -> bytes:
    """The same attributes with these trace headers, which are no part of an identity or a fingerprint."""
    return attributes_of([*headers_of(packed_attributes), *((name, value.encode()) for name, value in trace.items())])


def trace_of(packed_attributes: bytes) -> dict[str, str]:
    headers = headers_of(packed_attributes)
    return {name: value.decode(errors="replace") for name, value in headers if name in TRACE_HEADERS}


def seal(
    message: Message,
    id: str,
    source: str,
    time: str,
    tenant: str,
    operation: str,
    in_reply_to: str | None = None,
) -> Envelope:
    """Serialize a message, or raise `ContractError` if it cannot be sent or would not arrive as it is."""
    model = type(message)
    contract, codec = contract_of(model), get_codec(model)
    value: bytes | None = codec.serialize_model(message)
    key = key_of(message, contract)
    packed = attributes(id, source, contract.type, time, tenant, operation, in_reply_to)
    if contract.tombstone:
        assert isinstance(message, Tombstone)
        if key is None:
            raise ContractError(f"this {model.__name__} has no key, so it is the tombstone of nothing")
        codec.verify_round_trip(message, message.data_of(key))
        value = None
    size = len(value or b"") + len(packed) + len(key or b"")
    if size > MAX_MESSAGE_BYTES:
        raise ContractError(
            f"this {type(message).__name__} is {size:,} bytes and the limit is {MAX_MESSAGE_BYTES:,}:"
            " store the bulk elsewhere and send a reference"
        )
    return Envelope(contract.topic, key, value, packed)


def check_attribute(what: str, text: str, max_chars: int = MAX_ATTRIBUTE_CHARS) -> str:
    """Return a received type, tenant or operation key unchanged, or raise `Unreadable`."""
    if not isinstance(text, str):
        raise Unreadable(f"{what} is not text")
    if not 0 < len(text) <= max_chars or (not text.isprintable() and _CONTROL.search(text)):
        raise Unreadable(f"{what} is empty, too long or holds a control character")
    return text


def read_attribute(headers: Mapping[str, bytes | None], name: str) -> str:
    value = headers.get(name)
    if value is None:
        raise Unreadable(f"the {name} header is missing or null")
    try:
        text = value.decode()
    except UnicodeDecodeError:
        raise Unreadable(f"the {name} header is not valid UTF-8") from None
    # isprintable() is the quick yes; it also says no to much that is allowed, such as a no-break space.
    if 0 < len(text) <= MAX_ATTRIBUTE_CHARS and text.isprintable():
        return text
    return check_attribute(f"the {name} header", text)


def index_headers(headers: Headers) -> dict[str, bytes | None]:
    """Headers by name. Kafka allows repeats, but an identity with two readings is no identity."""
    by_name = dict(headers)
    if len(by_name) != len(headers):
        for name, value in headers:
            if name in _ATTRIBUTE_HEADERS and value != by_name[name]:
                raise Unreadable(f"the {name} header appears twice, with different values")
    return by_name


def read_operation(headers: Mapping[str, bytes | None]) -> str:
    """The operation key. Without our extension, CloudEvents' own identity is source and id."""
    if "ce_operation" in headers:
        return read_attribute(headers, "ce_operation")
    # A source is a URI reference and holds no raw space; escaping one keeps the join unambiguous.
    source = read_attribute(headers, "ce_source").replace(" ", "%20")
    return f"{source} {read_attribute(headers, 'ce_id')}"
