"""A message arrives as it was sent, or serializing it raises `ContractError`."""

import math
import random
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from asyncpg.pgproto.pgproto import UUID as DriverUUID
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    create_model,
)

from counterfoil.consumers import Consumer
from counterfoil.consumers.effects import Effect, schedule
from counterfoil.contracts import AmountMinor, ContractError, Message, Tombstone, fingerprint, seal
from counterfoil.outbox import enqueue

PAYLOAD_TEXT = "confidential"
Doubled = Annotated[int, AfterValidator(lambda amount: amount * 2)]


class Deposit(BaseModel):
    amount: int


class Withdrawal(BaseModel):
    amount: int


class CardDeposit(Deposit):
    card: str


class Limits(BaseModel):
    retry_count: int = Field(default=5, exclude_if=lambda count: count == 0)


class Attachment(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64")
    content: bytes


class Measurement(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")
    value: float


class Extensible(BaseModel):
    model_config = ConfigDict(extra="allow")


class Cached(BaseModel):
    amount: int
    _source: str = "default"

    @cached_property
    def doubled(self):
        return self.amount * 2


class Box[T](BaseModel):
    content: T


@dataclass(slots=True)
class Annotation:
    detail: Any = field(compare=False)


class Point(NamedTuple):
    x: int
    y: int


class Token:
    def __init__(self, text):
        self.text = text


Incoming = StrEnum("Incoming", ["transfer"])
Outgoing = StrEnum("Outgoing", ["transfer"])
TokenField = Annotated[
    Any, PlainValidator(lambda value: Token(getattr(value, "text", value))), PlainSerializer(lambda token: token.text)
]


def declare_message(annotation):
    class Sample(Message, type="round_trip.sample"):
        value: annotation

    return Sample


def serialize_message(message):
    return seal(message, "1", "test", "", "acme", "1").data


def nest_lists(depth):
    return [nest_lists(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("annotation", "value", "expected_error"),
    [
        (Deposit, CardDeposit(amount=1, card=PAYLOAD_TEXT), "value is of type CardDeposit and would arrive as Deposit"),
        (list[Deposit | Withdrawal], [Deposit(amount=1), Withdrawal(amount=1)], r"value\[1\] is of type Withdrawal"),
        (Incoming | Outgoing, Outgoing.transfer, "Outgoing and would arrive as Incoming"),
        (Annotated[int, BeforeValidator(lambda major: int(Decimal(major) * 100))], "12.50", "another value"),
        (Doubled, 1, "another value"),
        (Annotated[Decimal, PlainSerializer(float)], "1.000000000000000001", "another value"),
        (dict[str, Any], {PAYLOAD_TEXT: SecretStr(PAYLOAD_TEXT)}, "SecretStr and would arrive as str"),
        (dict[str, Any], {"total": Decimal(1)}, "Decimal and would arrive as str"),
        (dict[str, Any], {"total": math.inf}, "infinity or a NaN"),
        (dict[int | str, int], {1: 1, "1": 2}, "another value"),
        (dict[tuple[str, str], int], {(PAYLOAD_TEXT, "b"): 1}, "value fails validation"),
        (Sequence[int], (1, 2), "tuple and would arrive as list"),
        (Iterable[int], [1, 2], "Sample.value"),
        (Limits, Limits(retry_count=0), "value.retry_count would arrive with another value"),
        (Attachment, Attachment(content=b"\xff\x00"), "value.content"),
        (Measurement, Measurement(value=math.inf), "infinity or a NaN"),
        (Extensible, Extensible(day=date(2027, 1, 1)), "date and would arrive as str"),
        (Annotation, Annotation(UUID(int=1)), "value.detail is of type UUID"),
        (Any, nest_lists(200), "nested more than 200"),
        (datetime, datetime(1900, 1, 1, tzinfo=ZoneInfo("Asia/Kolkata")), "another value"),
    ],
)
def test_value_that_would_change_is_rejected_without_quoting_payload(annotation, value, expected_error):
    with pytest.raises(ContractError, match=expected_error) as raised:
        serialize_message(declare_message(annotation)(value=value))
    assert PAYLOAD_TEXT not in str(raised.value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))),
        (list[UUID], [DriverUUID("0" * 32)]),
        (Annotated[str, AfterValidator(str.upper)], "eur"),
        (Annotated[SecretStr, PlainSerializer(lambda secret: secret.get_secret_value())], "word"),
        (Box[int], Box(content=1)),
        (TokenField, "text"),
        (dict[str, Any], {"direction": Incoming.transfer, "note": "NaN"}),
        (deque[Point], [(1, 2)]),
        (Any, nest_lists(199)),
    ],
)
def test_value_that_is_preserved_is_accepted(annotation, value):
    message = declare_message(annotation)(value=value)
    assert serialize_message(message) == message.model_dump_json().encode()


def test_private_and_cached_attributes_are_not_compared():
    value = Cached(amount=1)
    value._source = "import"
    assert value.doubled == 2
    assert serialize_message(declare_message(Cached)(value=value)) == b'{"value":{"amount":1}}'


def test_enum_default_is_accepted_with_use_enum_values():
    Direction = Enum("Direction", {"CREDIT": "credit"})

    class Entry(BaseModel):
        model_config = ConfigDict(use_enum_values=True)
        direction: Direction = Direction.CREDIT
        detail: Any = None

    model = declare_message(Entry)
    assert serialize_message(model(value=Entry())) == b'{"value":{"direction":"credit","detail":null}}'
    with pytest.raises(ContractError, match="detail is of type Direction"):
        serialize_message(model(value=Entry(detail=Direction.CREDIT)))


def test_values_that_bypassed_validation_are_rejected():
    model = declare_message(AmountMinor)
    default_model = declare_message(Annotated[AmountMinor, Field(default=0)])
    for message in (model(value=1).model_copy(update={"value": -5}), model.model_construct(value=0), default_model()):
        with pytest.raises(ContractError, match="value fails validation with greater_than"):
            serialize_message(message)


def test_tombstone_key_that_would_change_type_is_rejected():
    class Erased(Tombstone, type="round_trip.erased", key="id"):
        id: int | str

    assert serialize_message(Erased(id="7")) is None
    with pytest.raises(ContractError, match="int and would arrive as str"):
        serialize_message(Erased(id=7))


async def test_enqueue_schedule_and_listener_reply_are_checked(counterfoil_database):
    class Payout(Effect, type="round_trip.payout"):
        value: Doubled

    class Request(Message, type="round_trip.request"):
        pass

    database, consumer, reply = counterfoil_database, Consumer("replier"), declare_message(Doubled)(value=1)

    @consumer.listener
    async def send_reply(request: Request) -> Message:
        return reply

    with database.recording() as written:
        async with database.engine.begin() as connection:
            with pytest.raises(ContractError, match="another value"):
                await enqueue(connection, reply)
            with pytest.raises(ContractError, match="another value"):
                await schedule(connection, Payout(value=1), operation="1")
        outcome = await database.deliver(consumer, Request())
    assert (outcome.kind, outcome.cause, written.entries) == ("failed", "ContractError", [])


class Generated(NamedTuple):
    annotation: Any
    value: Any
    is_exact: bool
    """Whether the value is known to survive, so that rejecting it is an error as well."""


def generate_scalar(rng):
    number = rng.choice([0, 1, -1, 2**53 + 1, rng.getrandbits(80)])
    exact = [
        (int, number),
        (bool, rng.random() < 0.5),
        (float, rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30)),
        (str, rng.choice(["", "1", "null", 'zoë\0"\\', "[{"])),
        (Decimal, Decimal(f"{number}e-{rng.randint(0, 20)}")),
        (UUID, UUID(int=abs(number))),
        (datetime, datetime(2027, 1, 1, tzinfo=UTC) + timedelta(microseconds=rng.getrandbits(50))),
        (timedelta, timedelta(microseconds=rng.getrandbits(40))),
        (Outgoing, Outgoing.transfer),
        (Literal["a", 1], rng.choice(["a", 1])),
        (Withdrawal, Withdrawal(amount=number)),
    ]
    inexact = [
        (Doubled, number),
        (Deposit, CardDeposit(amount=number, card="1")),
        (Deposit | Withdrawal, rng.choice([Deposit, Withdrawal])(amount=number)),
        (Limits, Limits(retry_count=rng.randint(0, 1))),
    ]
    return Generated(*rng.choice(exact), True) if rng.random() < 0.8 else Generated(*rng.choice(inexact), False)


def generate_field(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return generate_scalar(rng)
    first, second = generate_field(rng, depth - 1), generate_field(rng, depth - 1)
    are_exact = first.is_exact and second.is_exact
    match rng.choice(["list", "tuple", "dict", "optional", "model", "union", "any"]):
        case "list":
            return Generated(list[first.annotation], [first.value] * rng.randint(0, 2), first.is_exact)
        case "tuple":
            return Generated(tuple[first.annotation, second.annotation], (first.value, second.value), are_exact)
        case "dict":
            return Generated(dict[str, first.annotation], {"key": first.value}, first.is_exact)
        case "optional":
            return Generated(first.annotation | None, rng.choice([first.value, None]), first.is_exact)
        case "model":
            model = create_model("Nested", a=(first.annotation, Field(alias="A")), b=second.annotation)
            return Generated(model, model(A=first.value, b=second.value), are_exact)
        case "union":
            return Generated(first.annotation | second.annotation, second.value, False)
        case _:
            return Generated(Any, first.value, False)


@pytest.mark.parametrize("seed", range(4))
def test_generated_contract_arrives_unchanged_or_is_rejected(seed):
    rng, accepted_count, rejected_count = random.Random(seed), 0, 0
    for _ in range(150):
        generated = generate_field(rng, depth=3)
        message = declare_message(generated.annotation)(value=generated.value)
        try:
            data = serialize_message(message)
        except ContractError:
            assert not generated.is_exact, generated
            rejected_count += 1
        else:
            fingerprint(data)
            assert message.from_wire(data) == message, generated
            accepted_count += 1
    assert min(accepted_count, rejected_count) >= 15
