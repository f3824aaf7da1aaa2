"""A message is a pydantic model with a contract: its type, topic, key and reply topic."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, Self
from uuid import UUID

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError

from counterfoil.contracts.codec import get_codec
from counterfoil.contracts.errors import ContractError, Unreadable
from counterfoil.contracts.fidelity import unfaithful_fields
from counterfoil.contracts.names import check_kafka_name, check_name

_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,38}")


@dataclass(frozen=True, slots=True)
class Contract:
    type: str
    topic: str
    key: str | None = None
    replies: str | None = None
    incidental: frozenset[str] = frozenset()
    """Top-level JSON names that a resend may change without becoming a conflict."""
    tombstone: bool = False

    def __post_init__(self) -> None:
        check_name("type", self.type)
        check_kafka_name("topic (which defaults to the type)", self.topic)
        if self.replies is not None:
            check_kafka_name("replies", self.replies)


class Message(BaseModel):
    """Subclass it with `type=`, and optionally `topic=`, `key=`, `replies=` and `incidental=`.

    A subclass without `type=` only shares fields: it inherits no contract and cannot be sent.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_by_name=True)

    __contract__: ClassVar[Contract | None] = None
    __declared__: ClassVar[dict[str, Any]]

    def __init_subclass__(
        cls,
        *,
        type: str | None = None,
        topic: str | None = None,
        key: str | None = None,
        replies: str | None = None,
        incidental: Collection[str] = (),
    ) -> None:
        super().__init_subclass__()
        if type is None and (topic or key or replies or incidental):
            raise ContractError(f"{cls.__name__} declares part of a contract but no type=")

    @classmethod
    def __pydantic_init_subclass__(cls, **declared: Any) -> None:
        cls.__declared__ = declared
        cls.__contract__ = _declare(cls, **declared) if declared.get("type") is not None else None

    @classmethod
    def __pydantic_on_complete__(cls) -> None:
        # A model that names a class defined after it learns its aliases and nested fields only now.
        if "__declared__" in vars(cls):
            cls.__pydantic_init_subclass__(**cls.__declared__)

    @classmethod
    def from_wire(cls, data: bytes) -> Self:
        """Parse a message's JSON, or raise `Unreadable` naming the fields at fault."""
        try:
            message: Self = get_codec(cls).parse_json(data)
        except ValidationError as error:
            faults = "; ".join(
                f"{'.'.join(map(str, fault['loc'])) or 'data'}: {fault['msg']}" for fault in error.errors()[:10]
            )
            raise Unreadable(f"not a valid {cls.__name__}: {faults}") from None
        return message


class Tombstone(Message):
    """A message with a null value, which makes a compacted topic forget its key. The key is its only field."""

    @classmethod
    def data_of(cls, key: bytes) -> bytes:
        """The JSON that `from_wire` reads, made from a record's key, or `Unreadable`."""
        ((name, field),) = cls.model_fields.items()
        wants_integer = isinstance(field.annotation, type) and issubclass(field.annotation, int)
        try:
            value = int(key) if wants_integer and _INTEGER.fullmatch(key) else key.decode()
        except UnicodeDecodeError:
            raise Unreadable("a tombstone's key must be UTF-8 text") from None
        return msgspec.json.encode({field.serialization_alias or name: value})


def _declare(
    model: type[Message],
    type: str,
    topic: str | None = None,
    key: str | None = None,
    replies: str | None = None,
    incidental: Collection[str] = (),
) -> Contract:
    fields = model.model_fields
    incidental = [incidental] if isinstance(incidental, str) else incidental
    for name in [*incidental, *([key] if key else [])]:
        if name not in fields:
            raise ContractError(f"{model.__name__} has no field {name!r}; it has {', '.join(fields)}")
    tombstone = issubclass(model, Tombstone)
    if tombstone and list(fields) != [key]:
        raise ContractError(f"{model.__name__} is a tombstone, which carries only its key: give it key= and that field")
    if model.__pydantic_complete__:
        for complaint in unfaithful_fields(model.__pydantic_core_schema__, model.__name__):
            raise ContractError(complaint)
    json_names = frozenset(fields[name].serialization_alias or name for name in incidental)
    return Contract(type, topic or type, key, replies, json_names, tombstone)


def contract_of(model: type[Message]) -> Contract:
    contract: Contract | None = getattr(model, "__contract__", None)
    if contract is None:
        raise ContractError(
            f'{model.__name__} has no contract: declare it as `class {model.__name__}(Message, type="...")`'
        )
    return contract


def descendants(base: type[Message] = Message) -> Iterator[type[Message]]:
    """Every message class that has been imported."""
    for model in base.__subclasses__():
        yield model
        yield from descendants(model)


def key_of(message: Message, contract: Contract) -> bytes | None:
    """The Kafka key: the key field as UTF-8 text, which is how Java's StringSerializer writes it."""
    if contract.key is None:
        return None
    value = getattr(message, contract.key)
    if type(value) is str:
        return value.encode()
    if value is None:
        return None
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise ContractError(f"the key {contract.key!r} must be text, an integer or a UUID")
    return str(value).encode()
