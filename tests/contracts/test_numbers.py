"""A JSON number reaches a `Decimal` or an `int` with every digit."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, TypedDict

import pytest
from pydantic import AliasPath, BaseModel, BeforeValidator, Field, PlainValidator, model_validator

from counterfoil.contracts import AmountMinor, Message, Unreadable

NUMBER = "12345678901234567.89"
EXPECTED = Decimal(NUMBER)


class Price(BaseModel):
    amount: Decimal = Field(validation_alias=AliasPath("net", 1), serialization_alias="amount")
    model_config = {"validate_by_name": True}


class Renamed(BaseModel):
    amount: Decimal

    @model_validator(mode="before")
    @classmethod
    def rename_total(cls, data):
        return {"amount": data["total"]}


@dataclass
class Fee:
    amount: Decimal


class Tax(TypedDict):
    amount: Decimal


class Rate(NamedTuple):
    weight: float
    amount: Decimal


class Sum(BaseModel):
    operand: Sum | Product | Decimal


class Product(BaseModel):
    operand: Sum | Product | Decimal


def parse_value(annotation, text):
    class Sample(Message, type="numbers.sample"):
        value: annotation

    return Sample.from_wire(f'{{"value": {text}}}'.encode()).value


@pytest.mark.parametrize(
    "text", [NUMBER, "1.000000000000000001", "-0.10", "25.00", "25.0", "1E+400", "1e-400", "0.1", "7"]
)
def test_decimal_keeps_digits_and_scale(text):
    assert parse_value(Decimal, text).as_tuple() == Decimal(text).as_tuple()


@pytest.mark.parametrize(
    ("annotation", "template", "expected"),
    [
        (Annotated[Decimal, Field(strict=True)] | None, "%s", EXPECTED),
        (Annotated[Decimal, BeforeValidator(lambda value: value)], "%s", EXPECTED),
        (Annotated[Decimal, PlainValidator(lambda value: Decimal(str(value)))], "%s", EXPECTED),
        (float | Decimal, "%s", EXPECTED),
        (Sequence[Decimal], f"[{'1, ' * 300}%s]", [Decimal(1)] * 300 + [EXPECTED]),
        (dict[str, tuple[float, Decimal]], '{"a": [0.10, %s]}', {"a": (0.1, EXPECTED)}),
        (Price, '{"net": [0, %s]}', Price(amount=EXPECTED)),
        (Renamed, '{"total": %s}', Renamed(total=EXPECTED)),
        (Fee, '{"amount": %s}', Fee(EXPECTED)),
        (Tax, '{"amount": %s}', {"amount": EXPECTED}),
        (Rate, "[0.10, %s]", Rate(0.1, EXPECTED)),
    ],
    ids=lambda argument: str(argument)[:30],
)
def test_nested_decimal_keeps_digits(annotation, template, expected):
    assert parse_value(annotation, template % NUMBER) == expected


def test_decimal_in_recursive_union_keeps_digits():
    assert parse_value(Sum, f'{{"operand": {{"operand": {NUMBER}}}}}').operand.operand == EXPECTED


def test_float_any_and_string_next_to_decimal_are_unchanged():
    annotation = tuple[Decimal, Annotated[float, Field(strict=True)], Any, str]
    parsed = parse_value(annotation, f'[{NUMBER}, {NUMBER}, [{NUMBER}], "a:1.10"]')
    assert parsed == (EXPECTED, float(NUMBER), [float(NUMBER)], "a:1.10")


@pytest.mark.parametrize("text", ["9007199254740993.0", "9.1234567890123e18", "25.00"])
def test_integer_written_with_fraction_or_exponent_is_exact(text):
    assert parse_value(int, text) == Decimal(text)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(int, "1.000000000000000001"), (tuple[AmountMinor, Decimal], "[25.00, 1]"), (Decimal, "1.10,"), (str, "1.10")],
)
def test_number_that_field_cannot_hold_is_unreadable(annotation, text):
    with pytest.raises(Unreadable):
        parse_value(annotation, text)
