"""Decoders for what Spring Kafka and Debezium's outbox router write."""

import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from counterfoil.consumers.decoders.hook import Decoded, Undecodable
from counterfoil.consumers.decoders.sources import (
    NOT_JSON,
    FromHeader,
    FromOffset,
    Source,
    check_source,
    members_of,
    text_or_integer,
    tombstone_operation,
)
from counterfoil.consumers.delivery import Record
from counterfoil.consumers.errors import ListenerError
from counterfoil.contracts import DEFAULT_TENANT, Message, Unreadable, check_name, contract_of

Types = type[Message] | Mapping[str, type[Message] | None]

IGNORED_TYPE = "(mapped to None)"

_SEPARATORS = re.compile(r"[\W_]")
_JAVA_QUALIFIER = re.compile(r".*[.$]")


class Neighbour:
    """JSON whose type is fixed, or named by a header. A name is only ever looked up in `types`.

    With a fixed type, a record that states any other type is a dead letter.
    """

    type_header: str
    fallback_type_headers: tuple[str, ...] = ("ce_type",)
    """Where a record without `type_header` may state its type."""
    operation_header: str | None = None

    def __init__(
        self,
        types: Types,
        *,
        operation: Source | None = None,
        tenant: Source | str = DEFAULT_TENANT,
        tombstones: Source | None = None,
        type_header: str | None = None,
    ) -> None:
        """`types` is the one contract of every record, or maps each name to its contract or, to skip it, to None."""
        if operation is None:
            if self.operation_header is None:
                raise ListenerError('say where the operation key is: operation=FromHeader("name") or FromField("name")')
            operation = FromHeader(self.operation_header)
        if isinstance(tenant, FromOffset):
            raise ListenerError("an offset is no tenant: give tenant= a name, a FromHeader or a FromField")
        self._operation = check_source("operation", operation)
        self._tenant = check_name("tenant", tenant) if isinstance(tenant, str) else check_source("tenant", tenant)
        self._tombstones = None if tombstones is None else check_source("tombstones", tombstones)
        self._name = FromHeader(type_header or self.type_header)
        self._fixed = None if isinstance(types, Mapping) else contract_of(types).type
        self._fixed_names = [] if isinstance(types, Mapping) else [types.__name__, contract_of(types).type]
        named = types.items() if isinstance(types, Mapping) else ()
        self._types = {name: IGNORED_TYPE if model is None else contract_of(model).type for name, model in named}

    def gives(self, type: str) -> bool:
        return type == self._fixed or type in self._types.values()

    def unwrap(self, written: bytes) -> bytes | None:
        return written

    def __call__(self, record: Record) -> Decoded:
        data = None if record.value is None else self.unwrap(record.value)
        type, tenant = None, DEFAULT_TENANT
        try:
            # The tenant comes first, for the dead letter's queue. A type to skip is skipped even without one.
            try:
                tenant = self._tenant if isinstance(self._tenant, str) else self._tenant(record, data)
            finally:
                type = self._type(record, data)
            if type == IGNORED_TYPE:
                raise Unreadable("its type is mapped to None")
            if data is not None:
                return Decoded(type, self._operation(record, data), data, tenant)
            return Decoded(type, self._of_tombstone(record), None, tenant, record.key and self.unwrap(record.key))
        except Unreadable as error:
            raise Undecodable(error, type=type, tenant=tenant) from None

    def _type(self, record: Record, data: bytes | None) -> str | None:
        header = self._name
        if self._fixed is not None or data is None:
            header_names = [name for name, value in record.headers if value]
            if header.name not in header_names:
                fallback_name = next((name for name in self.fallback_type_headers if name in header_names), None)
                if fallback_name is None:
                    return None if data is None else self._fixed
                header = FromHeader(fallback_name)
        name = header(record, data)
        if name in self._types:
            return self._types[name]
        if self._fixed is None:
            raise Unreadable(f"{header.name} is {name!r}: map that to a contract, or to None to skip it")
        if name in self._fixed_names or self._is_fixed_type(name):
            return self._fixed
        raise Unreadable(
            f"{header.name} is {name!r}, but the decoder reads only {self._fixed_names[0]}:"
            f" give it a mapping from each {header.name} to its contract, or to None to skip it"
        )

    def _is_fixed_type(self, name: str) -> bool:
        """Return whether `name` is the fixed contract's class name or type, apart from case and separators."""
        return _normalize_name(name) in map(_normalize_name, self._fixed_names)

    def _of_tombstone(self, record: Record) -> str:
        try:
            return self._operation(record, None)
        except Unreadable:
            return tombstone_operation(self._tombstones, record)


class Spring(Neighbour):
    """Spring Kafka's JSON serializer. It names a class or a mapped token, and writes no identity of its own."""

    type_header = "__TypeId__"

    def _is_fixed_type(self, name: str) -> bool:
        return super()._is_fixed_type(name) or super()._is_fixed_type(_JAVA_QUALIFIER.sub("", name))


class Debezium(Neighbour):
    """Debezium's outbox router, through Kafka Connect's string or JSON converter."""

    type_header = "type"
    # The router writes eventType with table.fields.additional.placement=type:header:eventType.
    fallback_type_headers = ("ce_type", "eventType")
    operation_header = "id"

    def unwrap(self, written: bytes) -> bytes | None:
        """What is not JSON comes back as it is, to be a dead letter under its own identity."""
        with suppress(*NOT_JSON):
            if written.startswith(b"{") and b'"schema"' in written:
                members: dict[str, msgspec.Raw] = members_of(written)
                if members.keys() == {"schema", "payload"}:
                    written = bytes(members["payload"])
                    if written == b"null":
                        return None
            if written.startswith(b'"'):
                return str(text_or_integer(written)).encode()
        return written


def _normalize_name(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold()
