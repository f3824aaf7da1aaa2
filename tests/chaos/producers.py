"""An application that enqueues in overlapping transactions, and rolls some of them back."""

import asyncio
import random
import types
from contextlib import asynccontextmanager

from pydantic import SecretStr
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from counterfoil.outbox import enqueue
from counterfoil.runtime import open_engine
from tests.chaos.journal import TENANT, SentStep
from tests.chaos.site import DATABASE_AWAY
from tests.chaos.steps import TOPIC, Step, get_step_model

NAME = "producer"
PRODUCERS = 3
LANES = 12
PAUSE_S = 0.15

# Commits with the messages, and so tells the checker what became of a transaction whose COMMIT got no answer.
_WITNESS = text("INSERT INTO committed SELECT unnest(CAST(:operations AS text[]))")


class Producers:
    def __init__(self, site, journal, seed):
        self._site = site
        self._journal = journal
        self._seed = seed
        self._confirmed = []
        self.models = {TOPIC: Step}
        self.finishing = False
        self.steps_version = 1
        """The newest message type that is sent to `TOPIC`."""
        self.next_batch_size = None
        """Overrides the number of steps in the next transaction."""

    async def run(self):
        url = SecretStr(self._site.proxy.url(self._site.urls["main"], NAME))
        async with open_engine(self._site.settings.model_copy(update={"database_url": url})) as engine:
            chances = [random.Random(f"{self._seed} producer {number}") for number in range(PRODUCERS)]
            await asyncio.gather(*(self._produce(engine, chance) for chance in chances))

    @asynccontextmanager
    async def missing_topic(self):
        """From now on some messages go to a new topic, which is created only on leaving."""
        topic = f"late-{len(self.models)}"
        self.models[topic] = types.new_class("LateStep", (Step,), {"type": "step", "topic": topic, "key": "lane"})
        yield topic
        await self._site.create_topic(topic)

    async def _produce(self, engine, chance):
        while not self.finishing:
            try:
                await self._transact(engine, chance)
            except (DBAPIError, *DATABASE_AWAY):
                self._journal.tally["transactions that failed or got no answer"] += 1
            await asyncio.sleep(chance.uniform(0, 2 * PAUSE_S))

    async def _transact(self, engine, chance):
        async with engine.connect() as connection:
            began, roll_back = self._journal.tick(), chance.random() < 0.15
            batch_size, self.next_batch_size = self.next_batch_size, None
            steps = [self._step(chance, began, roll_back) for _ in range(batch_size or chance.randint(1, 4))]
            for step in steps if batch_size else ():
                # A failure would park the rest of the batch, and its retries would delay the next faults.
                step.data["failures"] = 0
            await connection.execute(_WITNESS, {"operations": [step.key for step in steps]})
            for step in steps:
                await self._enqueue(connection, step, step.data)
            if self._confirmed and (draw := chance.random()) < 0.15:
                again = chance.choice(self._confirmed[-50:])
                await self._enqueue(connection, again, again.data if draw < 0.1 else again.data | {"value": -1})
            if chance.random() < 0.2:
                # Others commit higher outbox ids meanwhile.
                await asyncio.sleep(chance.uniform(0, 0.5))
            if roll_back:
                await connection.rollback()
                self._journal.tally["transactions rolled back"] += 1
                return
            await connection.commit()
        now = self._journal.tick()
        for step in steps:
            step.confirmed = now
        self._confirmed += steps

    def _step(self, chance, began, rolled_back):
        number = len(self._journal.steps)
        data = {
            "lane": f"lane-{chance.randrange(LANES)}",
            "value": chance.randrange(10**6),
            "failures": chance.randint(1, 3) if chance.random() < 0.08 else 0,
            "refuse": chance.random() < 0.05,
        }
        topic = next(reversed(self.models)) if chance.random() < 0.25 else TOPIC
        step = SentStep(
            key=f"step-{number}", data=data, number=number, began=began, topic=topic, rolled_back=rolled_back
        )
        if topic == TOPIC:
            step.version = chance.choice((self.steps_version, chance.randint(1, self.steps_version), 1))
        self._journal.steps[step.key] = step
        return step

    async def _enqueue(self, connection, step, data):
        model = get_step_model(step.version) if step.topic == TOPIC else self.models[step.topic]
        await enqueue(connection, model(**data), tenant=TENANT, operation=step.key)
