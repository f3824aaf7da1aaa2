"""A user's module with awkward payloads, an effect, and an action."""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from counterfoil.consumers import Consumer, Refused
from counterfoil.consumers.decoders import Debezium
from counterfoil.consumers.effects import Attempt, Effect, Provider
from counterfoil.contracts import Message, Tombstone
from counterfoil.gateway import Facts, action


class Box(BaseModel):
    kind: Literal["box"] = "box"
    inside: list[Box] = []


class Tube(BaseModel):
    kind: Literal["tube"] = "tube"
    size: tuple[int, str]


class Ship(Message, type="parcel.ship", key="to", replies="parcel.answers"):
    to: str
    packing: Annotated[Box | Tube, Field(discriminator="kind")]
    weight_kg: Decimal = Field(alias="weightKg")


class Shipped(Message, type="parcel.shipped", topic="parcel.answers"):
    to: str


class Weighed(Message, type="parcel.weighed"):
    weight_kg: Decimal


class Collect(Effect, type="parcel.collect", replies="parcel.collections"):
    address: str


class Forgotten(Tombstone, type="parcel.forgotten", key="to"):
    to: str


scales = Consumer("scales", decoder=Debezium(Weighed))
depot = Consumer("depot")
courier = Provider("courier")


@depot.listener
async def ship(request: Ship) -> list[Shipped | Weighed]:
    """Ships to anywhere but nowhere."""
    if request.to == "nowhere":
        raise Refused("no such place")
    return [Shipped(to=request.to), Weighed(weight_kg=request.weight_kg)]


@scales.listener
async def weigh(weighed: Weighed) -> Forgotten:
    return Forgotten(to="anyone")


@courier.call
async def call(collect: Collect, attempt: Attempt) -> dict[str, object]:
    if collect.address == "nowhere":
        raise Refused("no such place")
    return {"van": 7}


@action(group="parcels", facts=lambda _: Facts())
def collect(params: Collect) -> Collect:
    """Have a parcel collected."""
    return params
