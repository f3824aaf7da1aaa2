"""Describes what consumers, providers and the gateway send and receive, as AsyncAPI 3."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from counterfoil.consumers import Consumer
from counterfoil.consumers.decoders import CloudEvents
from counterfoil.consumers.effects import Effect, Provider
from counterfoil.contracts import DEFAULT_TENANT, Conflict, Message, Receipt, Refusal, contract_of
from counterfoil.contracts.envelope import MAX_ATTRIBUTE_CHARS
from counterfoil.contracts.message import descendants
from counterfoil.contracts.ordering import ORDER_HEADER
from counterfoil.gateway import Actions, ReceiptKeeper

Model = type[Message]
Part = Consumer | Provider | Actions | Model
"""`Actions` stands for the gateway, and a message class for code that enqueues it."""
Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_NAME = {"type": "string", "minLength": 1, "maxLength": MAX_ATTRIBUTE_CHARS}
_HEADERS = {
    "ce_specversion": {"type": "string", "const": "1.0"},
    "ce_id": _NAME,
    "ce_source": _NAME,
    "ce_time": {"type": "string", "format": "date-time"},
    "content-type": {"type": "string", "default": "application/json"},
    "ce_tenant": _NAME | {"default": DEFAULT_TENANT},
    "ce_operation": _NAME | {"description": "The operation key. Without it, the identity is ce_source and ce_id."},
    "ce_inreplyto": _NAME | {"description": "The operation key of the message that caused this one."},
    ORDER_HEADER: {"type": "string", "description": "The relay's send order. Other producers leave it out."},
}


@dataclass(frozen=True, slots=True)
class _Operation:
    owner: str
    action: Literal["send", "receive"]
    model: Model
    replies: tuple[Model, ...] = ()
    description: str | None = None
    cloud_event: bool = True
    """False where a decoder reads a neighbour's own format, whose headers are not ours to describe."""


class _Draft7(GenerateJsonSchema):
    """AsyncAPI's schemas extend draft 7, and pydantic writes draft 2020-12 with OpenAPI's discriminator."""

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        union = super().tagged_union_schema(schema)
        union.pop("discriminator", None)
        return union

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        renamed = {"prefixItems": "items", "items": "additionalItems"}
        array = super().tuple_schema(schema)
        return {renamed.get(key, key): value for key, value in array.items()} if "prefixItems" in array else array


def asyncapi_document(
    parts: Iterable[Part], *, title: str, version: str, topic_prefix: str = "", group_prefix: str = ""
) -> Json:
    """A payload's schema is what its model accepts. The document names no server, so it can be published."""
    operations = [operation for part in parts for operation in _operations(part)]
    models = list(dict.fromkeys(model for each in operations for model in (each.model, *each.replies)))
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMAS + "{model}", schema_generator=_Draft7
    )
    # pydantic keeps apart classes of one name, so its names serve for the messages too.
    ids = {model: references[model, "validation"]["$ref"].removeprefix(_SCHEMAS) for model in models}
    answers = {model for each in operations for model in each.replies}
    events = answers | {each.model for each in operations if each.cloud_event}
    channels: Json = {}
    for model, id in ids.items():
        topic = contract_of(model).topic
        channel = channels.setdefault(topic, {"address": topic_prefix + topic, "messages": {}})
        channel["messages"][id] = {"$ref": f"#/components/messages/{id}"}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": title, "version": version},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": {
            f"{each.owner}.{each.action}.{ids[each.model]}": _operation(each, ids, group_prefix) for each in operations
        },
        "components": {
            "messages": {id: _message(model, id, model in events, model in answers) for model, id in ids.items()},
            "schemas": schemas.get("$defs", {}),
        },
    }


def _operations(part: Part) -> Iterator[_Operation]:
    if isinstance(part, Consumer):
        yield from _of_consumer(part)
    elif isinstance(part, Provider):
        for effect, _ in part.calls.values():
            yield from _of_sender(part.name, effect)
    elif isinstance(part, Actions):
        yield from _of_consumer(keeper := ReceiptKeeper(part))
        for action in part.values():
            yield from _of_sender(keeper.name, action.message, action.receipt)
    else:
        yield from _of_sender("application", part)


def _of_consumer(consumer: Consumer) -> Iterator[_Operation]:
    # By identity, because two models can declare equal contracts.
    models = {id(model.__contract__): model for model in descendants()}
    for route in consumer.routes.values():
        topic = consumer.get_refusal_topic(route)
        sent = [models[id(contract)] for contract in route.listener.emits]
        notices = (Refusal, Conflict) if consumer.replies(route) else (Refusal,)
        sent += _answers(route.model, *notices) if topic else []
        replies = tuple(dict.fromkeys(model for model in sent if contract_of(model).topic == topic))
        description = inspect.getdoc(route.listener.function)
        cloud_event = isinstance(consumer.decoder_of(route.contract.topic), CloudEvents)
        yield _Operation(consumer.name, "receive", route.model, replies, description, cloud_event)
        yield from (_Operation(consumer.name, "send", model) for model in sent)


def _of_sender(owner: str, model: Model, receipt: Model | None = None) -> Iterator[_Operation]:
    if issubclass(model, Effect):
        # An effect goes to its provider. Only its outcome reaches Kafka.
        yield from (_Operation(owner, "send", outcome) for outcome in _answers(model, Receipt, Refusal))
    else:
        on_replies = [receipt] if receipt and contract_of(receipt).topic == contract_of(model).replies else []
        yield _Operation(owner, "send", model, (*on_replies, *_answers(model, Refusal, Conflict)))


def _answers(request: Model, *kinds: Any) -> list[Model]:
    return [kind[request] for kind in kinds] if contract_of(request).replies else []


def _operation(operation: _Operation, ids: dict[Model, str], group_prefix: str) -> Json:
    def on_their_topic(*models: Model) -> Json:
        channel = f"#/channels/{contract_of(models[0]).topic}"
        return {"channel": {"$ref": channel}, "messages": [{"$ref": f"{channel}/messages/{ids[m]}"} for m in models]}

    described: Json = {"action": operation.action, **on_their_topic(operation.model)}
    if operation.description:
        described["description"] = operation.description
    if operation.replies:
        described["reply"] = on_their_topic(*operation.replies)
    if operation.action == "receive":
        described["bindings"] = {"kafka": {"groupId": {"type": "string", "const": group_prefix + operation.owner}}}
    return described


def _message(model: Model, id: str, cloud_event: bool, answers_a_request: bool) -> Json:
    contract = contract_of(model)
    message: Json = {
        "name": contract.type,
        "title": model.__name__,
        "payload": {"type": "null"} if contract.tombstone else {"$ref": _SCHEMAS + id},
    }
    if not cloud_event:
        return message | {"description": "A neighbour's record. The payload is what its decoder gives."}
    message["headers"] = {
        "type": "object",
        "properties": {"ce_type": {"type": "string", "const": contract.type}, **_HEADERS},
        "required": ["ce_specversion", "ce_id", "ce_source", "ce_type"],
    }
    if answers_a_request or contract.replies:
        header = "ce_inreplyto" if answers_a_request else "ce_operation"
        message["correlationId"] = {"location": f"$message.header#/{header}"}
    if contract.key:
        key = {"type": "string", "description": f"The field `{contract.key}`, as UTF-8 text."}
        message["bindings"] = {"kafka": {"key": key}}
    return message
