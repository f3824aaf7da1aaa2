from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PlainSerializer, Secret, SecretBytes, SecretStr
from pydantic.alias_generators import to_camel

from counterfoil.contracts import ContractError, Message, contract_of


class Line(BaseModel):
    amount: int = Field(default=0, exclude=True)


class Renamed(BaseModel):
    amount: int = Field(default=0, validation_alias="Amount")


@dataclass
class Login:
    password: SecretStr


class Tree(BaseModel):
    children: list[Tree]


class Early(Message, type="early", incidental=["sent_at"]):
    model_config = ConfigDict(alias_generator=to_camel)

    sent_at: Late


class Late(BaseModel):
    second: int


def carrying(annotation):
    class Carrier(Message, type="carrier"):
        value: annotation

    return Carrier


@pytest.mark.parametrize(
    ("annotation", "complaint"),
    [
        (SecretStr, "Carrier.value is a secret"),
        (Secret[int], "is a secret"),
        (dict[str, list[SecretBytes | int]] | None, "is a secret"),
        (Login, "value.password is a secret"),
        (set[str], "Carrier.value is a set"),
        (Sequence[frozenset[str]], "is a set"),
        (list[Line], "Line.amount is excluded"),
        (Renamed, "Renamed.amount is written as 'amount'"),
        (Annotated[int, Field(serialization_alias="Value")], "written as 'Value' but not read"),
    ],
)
def test_a_field_that_would_arrive_changed_fails_where_it_is_declared(annotation, complaint):
    with pytest.raises(ContractError, match=complaint):
        carrying(annotation)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Annotated[SecretStr, PlainSerializer(lambda secret: secret.get_secret_value())], "word"),
        (Annotated[set[str], PlainSerializer(lambda names: sorted(names))], {"b", "a"}),
        (Annotated[int, Field(alias="Value")], 1),
        (Annotated[int, Field(validation_alias="Value")], 1),
        (Annotated[int, Field(serialization_alias="new", validation_alias=AliasChoices("old", "new"))], 1),
        (tuple[Decimal, datetime], ("1.10", "2026-01-01T00:00:00Z")),
        (Tree, {"children": [{"children": []}]}),
    ],
)
def test_a_field_that_is_accepted_arrives_as_it_was_given(annotation, value):
    message = carrying(annotation)(value=value)
    assert message.from_wire(message.model_dump_json(by_alias=True).encode()) == message


def test_an_incidental_field_has_its_alias_though_its_class_is_defined_later():
    Early(sent_at=Late(second=1))
    assert contract_of(Early).incidental == {"sentAt"}
