"""What the console looks at: one database or two, and Kafka."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.effects import Desk, SendLog
from counterfoil.gateway import GATEWAY_SCHEMA, Actions, ExternalActions, Gateway
from counterfoil.gateway.policy import PolicyFile
from counterfoil.runtime import LIBRARY_SCHEMA, Settings, create_engine, describe, is_unreachable

T = TypeVar("T")

log = logging.getLogger("counterfoil.console")

MAIN = "main"
READ_DEADLINE_S = 8


class Deployment:
    def __init__(self, settings: Settings, actions: Actions) -> None:
        self.settings = settings
        self.databases = {name: create_engine(each) for name, each in settings.by_database().items()}
        self.engine = self.databases[MAIN]
        self.gateway = Gateway(self.engine, PolicyFile(settings.policy_file, actions.group_by_action), actions)
        self._send_log = SendLog(self.engine, settings)
        self.desk = Desk(self.engine, settings.lease_s, ExternalActions(self.gateway), self._send_log)
        self._migrated = False

    async def require_schemas(self) -> None:
        if not self._migrated:
            for schema in (LIBRARY_SCHEMA, GATEWAY_SCHEMA):
                await schema.require(self.engine)
            self._migrated = True

    async def ask_each(self, read: Callable[[AsyncEngine], Awaitable[T]], skip: Collection[str] = ()) -> dict[str, T]:
        """The answers by database. One that is away is left out, so that the other can still be seen."""
        answers = {}

        async def ask(name: str) -> None:
            try:
                async with asyncio.timeout(READ_DEADLINE_S):
                    answers[name] = await read(self.databases[name])
            except Exception as error:
                if not is_unreachable(error):
                    raise
                log.warning("the %s database did not answer: %s", name, describe(error))

        await asyncio.gather(*(ask(name) for name in self.databases if name not in skip))
        return {name: answers[name] for name in self.databases if name in answers}

    async def close(self) -> None:
        await self.gateway.cancel_recount()
        await self.gateway.policy.close()
        await self._send_log.aclose()
        for engine in self.databases.values():
            await engine.dispose()
