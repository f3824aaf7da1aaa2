"""A user's consumer: a one-message listener that fails or refuses on request, and records the order of its work."""

import os
import types
from functools import cache

from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Policy, Refused
from counterfoil.contracts import Message

TOPIC = "steps"
VERSION_VARIABLE = "STEPS_VERSION"

# No unique key on `handled`: only the inbox stands between a duplicate and a second row.
TABLES = """
CREATE TABLE committed (operation text PRIMARY KEY);
CREATE TABLE handled (id bigserial PRIMARY KEY, operation text, lane text, value int, attempt int)
"""
_RECORD = text("INSERT INTO handled (operation, lane, value, attempt) VALUES (:operation, :lane, :value, :attempt)")


class Step(Message, type="step", topic=TOPIC, key="lane"):
    lane: str
    value: int
    failures: int
    refuse: bool


@cache
def get_step_model(version):
    """Return the message type that `version` of the consumer adds. All of them share `TOPIC` and its keys."""
    if version == 1:
        return Step
    return types.new_class(f"StepV{version}", (Step,), {"type": f"step.v{version}", "topic": TOPIC, "key": "lane"})


def register_listener(consumer, model):
    # deadline_s also bounds how long a frozen process keeps its locks.
    @consumer.listener(policy=Policy(first_retry_s=0.1, longest_retry_s=0.5, deadline_s=3))
    async def handle_step(step: model, session: AsyncSession, delivery: Delivery) -> None:
        # Written first, so that a failure or a refusal has something to undo.
        row = {"operation": delivery.operation, "lane": step.lane, "value": step.value, "attempt": delivery.attempt}
        await session.execute(_RECORD, row)
        if delivery.attempt <= step.failures:
            raise RuntimeError("not yet")
        if step.refuse:
            raise Refused("it asked to be refused", code="asked")


steps = Consumer("steps")
for version in range(1, int(os.environ.get(VERSION_VARIABLE, "1")) + 1):
    register_listener(steps, get_step_model(version))
