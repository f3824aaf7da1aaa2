"""Keeps the answers to what the gateway released."""

from functools import reduce
from operator import or_
from typing import Any

import msgspec
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Refused
from counterfoil.consumers.effects import SEND_LOG_TOPIC
from counterfoil.contracts import Conflict, Message, Refusal
from counterfoil.gateway.actions import Action, ActionError, Actions
from counterfoil.gateway.intents import intent_id
from counterfoil.gateway.outcomes import settle
from counterfoil.gateway.proposals import essential_fingerprint
from counterfoil.runtime import Appender

_RECEIPTS = Appender(
    "gateway.receipts",
    intent_id="uuid",
    id="uuid",
    kind="text",
    sender="text",
    type="text",
    fingerprint="bytea",
    data="json",
)
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ReceiptKeeper(Consumer):
    """The consumer `gateway`. It takes the receipt, the refusal and the conflict notice of each action."""

    def __init__(self, actions: Actions) -> None:
        super().__init__("gateway", concurrency=2, ignores="others")
        self._released = {each.contract.replies if each.effect else each.contract.topic for each in actions.values()}
        self._released |= {SEND_LOG_TOPIC for action in actions.values() if action.effect}
        self._kinds: dict[type[Message], tuple[str, Action]] = {}
        for action in actions.values():
            if action.receipt is not None:
                notices: Any = Refusal, Conflict
                models = action.receipt, *(notice[action.message] for notice in notices)
                for model, kind in zip(models, ("applied", "refused", "conflict"), strict=True):
                    if self._kinds.setdefault(model, (kind, action))[1].message is not action.message:
                        raise ActionError(f"action {action.name}: {model.__name__} already answers another message")

        async def keep(answers: Any, session: AsyncSession, deliveries: list[Delivery]) -> list[Refused | None]:
            return await self._keep(answers, session, deliveries)

        keep.__annotations__["answers"] = list.__class_getitem__(reduce(or_, self._kinds))
        self.listener(refuses_before_writing=True)(keep)

    @property
    def all_topics(self) -> set[str]:
        return super().all_topics | set(filter(None, self._released))

    async def _keep(
        self, answers: list[Message], session: AsyncSession, deliveries: list[Delivery]
    ) -> list[Refused | None]:
        outcomes: list[Refused | None] = []
        rows = []
        for answer, delivery in zip(answers, deliveries, strict=True):
            if (key := delivery.in_reply_to) is None:
                outcomes.append(Refused("it has no ce_inreplyto header", code="answers_nothing"))
                continue
            outcomes.append(None)
            (kind, action), data = self._kinds[type(answer)], delivery.record.value or b""
            echo = action.contract.type, _echo(action, kind, data)
            sender = (delivery.header("ce_source") or "unknown").replace("\0", "")[:255]
            rows.append((intent_id(delivery.tenant, key), delivery.id, kind, sender, *echo, data.decode()))
        if rows:
            driver: Any = (await (await session.connection()).get_raw_connection()).driver_connection
            await _RECEIPTS.append(driver, rows)
            await settle(driver, {row[0] for row in rows})
        return outcomes


def _echo(action: Action, kind: str, data: bytes) -> bytes:
    """The fingerprint of the request that an answer repeats."""
    members = _members(data)
    if kind != "applied":
        return essential_fingerprint(action, bytes(members["request"]))
    return essential_fingerprint(
        action, msgspec.json.encode({name: members[name] for name in action.echoed & members.keys()})
    )
