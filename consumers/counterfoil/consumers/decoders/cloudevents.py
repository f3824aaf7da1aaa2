"""The default decoder: CloudEvents in binary mode or, by content type, in structured mode."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import msgspec

from counterfoil.consumers.decoders.hook import Decoded, Undecodable
from counterfoil.consumers.decoders.sources import (
    NOT_JSON,
    Source,
    check_source,
    members_of,
    text_or_integer,
    tombstone_operation,
)
from counterfoil.consumers.delivery import Record
from counterfoil.contracts import DEFAULT_TENANT, Unreadable
from counterfoil.contracts.envelope import index_headers, read_attribute, read_operation


class _Event(msgspec.Struct, gc=False):
    id: str | None = None
    source: str | None = None
    type: str | None = None
    time: str | None = None
    tenant: str | int | None = None
    operation: str | int | None = None
    inreplyto: str | int | None = None
    data: msgspec.Raw = msgspec.Raw(b"null")
    data_base64: bytes | None = None


_ATTRIBUTES = {f"ce_{name}": name for name in _Event.__struct_fields__ if not name.startswith("data")}
_parse_event = msgspec.json.Decoder(_Event).decode


class CloudEvents:
    """`tombstones` gives the operation key of a null value that comes with no identity."""

    def __init__(self, *, tombstones: Source | None = None) -> None:
        self._tombstones = None if tombstones is None else check_source("tombstones", tombstones)

    def __call__(self, record: Record) -> Decoded:
        # Binary mode with nothing odd about it is nearly all traffic, and gets by on two calls.
        headers, data = dict(record.headers), record.value
        if data and len(headers) == len(record.headers) and headers.get("content-type") == b"application/json":
            try:
                type, tenant = _type_and_tenant(headers["ce_type"], headers["ce_tenant"])
                return Decoded(type, read_attribute(headers, "ce_operation"), data, tenant)
            except KeyError, Unreadable:
                pass
        return self._in_any_mode(record)

    def _in_any_mode(self, record: Record) -> Decoded:
        data, type, inner = record.value, None, None
        headers: Mapping[str, bytes | None] = {}
        try:
            headers = index_headers(record.headers)
            content_type = headers.get("content-type")
            if data and content_type and content_type.lower().startswith(b"application/cloudevents"):
                inner, data = _unwrap(data)
                header_type, headers = headers.get("ce_type"), inner
                if header_type and header_type != inner.get("ce_type", header_type):
                    raise Unreadable("the event's type differs from the record's ce_type header")
            if data is not None or "ce_type" in headers:
                type = read_attribute(headers, "ce_type")
            tenant = read_attribute(headers, "ce_tenant") if "ce_tenant" in headers else DEFAULT_TENANT
            if data is None and "ce_operation" not in headers and "ce_id" not in headers:
                return Decoded(type, tombstone_operation(self._tombstones, record), None, tenant)
            return Decoded(type, read_operation(headers), data, tenant, None, inner)
        except Unreadable as error:
            reason = error if inner is None else f"taking the structured event's attributes as headers, {error}"
            raise Undecodable(reason, type=type, tenant=_tenant_in(headers or dict(record.headers))) from None


@lru_cache(maxsize=4096)
def _type_and_tenant(type: bytes | None, tenant: bytes | None) -> tuple[str, str]:
    headers = {"ce_type": type, "ce_tenant": tenant}
    return read_attribute(headers, "ce_type"), read_attribute(headers, "ce_tenant")


def _unwrap(value: bytes) -> tuple[dict[str, bytes | None], bytes]:
    """The headers and data that the same event has in binary mode."""
    try:
        event, members = _parse_event(value), members_of(value)
    except NOT_JSON as error:
        raise Unreadable(f"the value is not one structured CloudEvent in JSON: {error}") from None
    headers: dict[str, bytes | None] = {
        header: str(found).encode()
        for header, name in _ATTRIBUTES.items()
        if (found := getattr(event, name)) is not None
    }
    for name, member in members.items():
        if name not in _Event.__struct_fields__ and (text := _format_attribute(bytes(member))) is not None:
            headers["content-type" if name == "datacontenttype" else f"ce_{name}"] = text
    if event.data_base64 is None:
        headers.setdefault("content-type", b"application/json")
    return headers, bytes(event.data) if event.data_base64 is None else event.data_base64


def _format_attribute(member: bytes) -> bytes | None:
    """Return a JSON value as a header value: a string unquoted, null as None, and anything else as it is written."""
    if member.startswith(b'"'):
        with suppress(*NOT_JSON):
            return str(text_or_integer(member)).encode()
    return None if member == b"null" else member


def _tenant_in(headers: Mapping[str, bytes | None]) -> str:
    try:
        return read_attribute(headers, "ce_tenant")
    except Unreadable:
        return DEFAULT_TENANT
