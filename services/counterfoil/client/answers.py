"""What the gateway answers. Fields that are not needed here are ignored."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel


class Key(BaseModel):
    tenant: str
    role: str


class Action(BaseModel):
    name: str
    description: str
    input_schema: dict[str, Any]


class Actions(BaseModel):
    actions: list[Action]


class Decision(BaseModel):
    reason: str | None = None


class Intent(BaseModel):
    id: str
    status: str
    params: dict[str, Any]
    receipt: dict[str, Any] | None
    decision: Decision


class Intents(BaseModel):
    intents: list[Intent]


class Problem(BaseModel):
    code: str
    detail: str
    retryable: bool = False
    fields: list[str] = []
    intent: str | None = None


class Accepted(BaseModel):
    intent: Intent
    replayed: bool


class Failed(BaseModel):
    problem: Problem


class UsedKey(BaseModel):
    key: str
    used_key: str
    created_at: datetime
    paid_at: datetime | None


class UsedKeys(BaseModel):
    used_keys: list[UsedKey]


class AccountCurrencies(BaseModel):
    currencies: dict[str, str]


class Batch(BaseModel):
    results: list[Accepted | Failed]
