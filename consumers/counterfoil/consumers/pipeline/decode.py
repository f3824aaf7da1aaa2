"""Stage 1: turns any record at all into a message, a dead letter or a record to skip. Pure."""

from collections.abc import Iterable, Mapping, Set

from msgspec.structs import astuple, replace

from counterfoil.consumers.consumer import DEFAULT_DECODER, Consumer
from counterfoil.consumers.decoders import Decoded as DecoderResult
from counterfoil.consumers.decoders import Decoder, Undecodable
from counterfoil.consumers.decoders.hook import guarded
from counterfoil.consumers.delivery import Record
from counterfoil.consumers.listener import Route
from counterfoil.consumers.pipeline.types import (
    NO_LISTENER,
    TOO_OLD,
    UNREADABLE,
    Decoded,
    DecodedMessage,
    Failure,
    IgnoredRecord,
    ReidentifiedRecord,
    UndecodableRecord,
)
from counterfoil.contracts import Tombstone, Unreadable, fingerprint, operation_id
from counterfoil.contracts.fingerprint import fingerprint_unreadable, raw_fingerprint, tombstone_fingerprint
from counterfoil.runtime.parked import Parked

_IDENTITY_CHANGED = Failure(UNREADABLE, "the decoder no longer gives the identity that it was parked under", False)


class RecordDecoder:
    """Decodes records for one consumer, with ids derived from `id_scope`."""

    def __init__(self, consumer: Consumer, topic_prefix: str, id_scope: str) -> None:
        self.id_scope = id_scope
        self._consumer = consumer
        self._topic_prefix = topic_prefix
        self._topics: dict[str, tuple[Decoder, dict[str | None, Route]]] = {}

    def decode_records(self, records: Iterable[Record], listened_types: Set[str] = frozenset()) -> list[Decoded]:
        """Return one result for each record. What cannot be read has its `failure` set, so this never raises.

        `listened_types` have a listener in another process, and are parked even if this process ignores them.
        """
        results = []
        for record in records:
            decoder, routes = self._topics.get(record.topic) or self._add_topic(record.topic)
            result = self._decode_record(record, decoder, routes, listened_types)
            if record.__class__ is Parked and isinstance(result, DecodedMessage):
                result = _pin_identity(result)
            results.append(result)
        return results

    def _decode_record(
        self, record: Record, decoder: Decoder, routes: Mapping[str | None, Route], listened_types: Set[str]
    ) -> Decoded:
        try:
            decoded = decoder(record)
            route = routes.get(decoded.type)
            if decoded.type is None and (route is None or decoded.data is not None):
                raise Undecodable(_explain_missing_type(decoded), tenant=decoded.tenant)
        except Unreadable as error:
            known = error if isinstance(error, Undecodable) else Undecodable(error)
            if known.type and known.type not in routes and self._is_skipped(record, known.type, "", listened_types):
                return IgnoredRecord(record, known.type)
            return self._build_placeholder(record, known)

        tenant, operation, data, failure = decoded.tenant, decoded.operation, decoded.data, None
        if route is None:
            type = decoded.type or ""
            if self._is_skipped(record, type, operation, listened_types):
                return IgnoredRecord(record, type)
            detail = f"no listener takes {type}: deploy one, or add the type to ignores= of the consumer"
            failure = Failure(NO_LISTENER, detail, retriable=False)
        else:
            type = route.contract.type
        incidental = route.contract.incidental if route else frozenset()
        try:
            if route is not None and route.contract.tombstone:
                data, digest = _read_tombstone(route, data, decoded.key or record.key)
            elif data is None:
                raise Unreadable("the record's value is null")
            else:
                digest = fingerprint(data, incidental)
        except Unreadable as error:
            digest, failure = fingerprint_unreadable(data, incidental), failure or build_unreadable_failure(error)
        id = operation_id(self.id_scope, tenant, type, operation)
        return DecodedMessage(tenant, type, operation, id, record, 1, digest, route, data, decoded.headers, failure)

    def _is_skipped(self, record: Record, type: str, operation: str, listened_types: Set[str]) -> bool:
        # A message that was parked while it had a listener is for an operator to dismiss.
        if isinstance(record, Parked) and record.type and (record.cause != NO_LISTENER or record.attempts):
            return False
        return type not in listened_types and self._consumer.is_ignored(type, operation)

    def _add_topic(self, kafka_topic: str) -> tuple[Decoder, dict[str | None, Route]]:
        """Cache a topic's decoder and its routes by type. A null value with no type goes to its only tombstone."""
        topic = kafka_topic.removeprefix(self._topic_prefix)
        routes: dict[str | None, Route] = {
            type: route for (route_topic, type), route in self._consumer.routes.items() if route_topic == topic
        }
        tombstones = [route for route in routes.values() if route.contract.tombstone]
        if len(tombstones) == 1:
            routes[None] = tombstones[0]
        decoder = self._consumer.decoder_of(topic)
        # The default decoder validates its own result. A bound method is the faster call.
        self._topics[kafka_topic] = DEFAULT_DECODER.__call__ if decoder is DEFAULT_DECODER else guarded(decoder), routes
        return self._topics[kafka_topic]

    def _build_placeholder(self, record: Record, error: Undecodable) -> UndecodableRecord:
        return UndecodableRecord(
            tenant=error.tenant,
            type="",
            operation=_format_coordinates(record),
            id=compute_placeholder_id(self.id_scope, record),
            record=record,
            fingerprint=raw_fingerprint(record.value),
            data=record.value,
            failure=build_unreadable_failure(error),
        )


def find_undeclared_types(consumer: Consumer, topic_prefix: str, records: Iterable[Record]) -> set[tuple[str, str]]:
    """Return the topic and type of each of `records` that has no listener and is not declared as ignored."""
    return {
        (message.record.topic, message.type)
        for message in RecordDecoder(consumer, topic_prefix, consumer.name).decode_records(records)
        if isinstance(message, DecodedMessage) and message.failure and message.failure.cause == NO_LISTENER
    }


def build_unreadable_failure(error: Exception) -> Failure:
    return Failure(UNREADABLE, str(error), retriable=False)


def compute_placeholder_id(id_scope: str, record: Record) -> str:
    """Return an id for a record with no identity, so that reading it again parks it only once."""
    return operation_id(id_scope, "", "", f"{_format_coordinates(record)} {raw_fingerprint(record.value).hex()}")


def _format_coordinates(record: Record) -> str:
    return f"{record.topic}[{record.partition}]@{record.offset}"


def _explain_missing_type(decoded: DecoderResult) -> str:
    if decoded.data is not None:
        return "the decoder found data but no type"
    return "the value is null and names no type, and the consumer does not take exactly one Tombstone on this topic"


def _read_tombstone(route: Route, data: bytes | None, key: bytes | None) -> tuple[bytes, bytes]:
    """Return a tombstone's JSON and fingerprint."""
    assert issubclass(route.model, Tombstone)
    if data is not None or key is None:
        raise Unreadable(f"{route.model.__name__} is a tombstone, so its record must have a key and a null value")
    return route.model.data_of(key), tombstone_fingerprint(key)


def _pin_identity(message: DecodedMessage) -> DecodedMessage:
    """Keep a parked message under the identity that its row has claimed, whatever the decoder says today."""
    row = message.parked_row
    if row is None or row.inbox_id is None or row.inbox_id == message.id:
        return message
    claimed = DecodedMessage(row.tenant, row.type, row.operation, row.inbox_id, row, data=row.value)
    if isinstance(message, UndecodableRecord):
        return replace(claimed, failure=message.failure)
    if not row.type and row.cause != TOO_OLD:
        return ReidentifiedRecord(*astuple(message))
    return replace(claimed, failure=_IDENTITY_CHANGED)
