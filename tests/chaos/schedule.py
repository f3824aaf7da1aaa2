"""Draws the faults from a seed, and runs several at a time on different targets."""

import asyncio
import logging
import random
from dataclasses import dataclass

from tests.chaos.faults import KINDS, ONCE_PER_TARGET_KINDS, STALL_KINDS

log = logging.getLogger("chaos")

AT_ONCE = 3
FAULT_DEADLINE_S = 180


class Wedged(Exception):
    pass


@dataclass(frozen=True)
class Fault:
    number: int
    kind: str
    target: str
    seed: int

    def __str__(self):
        return f"fault {self.number}, {self.kind} of {self.target}"

    def conflicts_with(self, other):
        """Return whether the two faults must not run at the same time."""
        targets, kinds = {self.target, other.target}, {self.kind, other.kind}
        return len(targets) == 1 or ("postgres" in targets and not kinds.isdisjoint(STALL_KINDS))


def draw(seed, count, kinds):
    """Return up to `count` faults. Every kind comes once before any repeats, and so does each of a kind's targets."""
    chance = random.Random(seed)
    targets = {
        kind: iter(KINDS[kind][1]) if kind in ONCE_PER_TARGET_KINDS else _dealt(chance, KINDS[kind][1])
        for kind in kinds
    }
    faults = []
    while len(faults) < count:
        next_round = [
            (kind, target) for kind in chance.sample(kinds, len(kinds)) if (target := next(targets[kind], None))
        ]
        if not next_round:
            break
        # The longest faults start first, so that the others overlap them.
        for kind, target in sorted(next_round, key=lambda entry: entry[0] not in STALL_KINDS):
            faults.append(Fault(len(faults) + 1, kind, target, chance.getrandbits(64)))
    return faults[:count]


def _dealt(chance, cards):
    while True:
        yield from chance.sample(cards, len(cards))


async def inject(faults, injector, on_start, on_done):
    """Each fault starts as soon as there is room and no running fault conflicts with it."""
    waiting, running = list(faults), {}
    async with asyncio.TaskGroup() as group:
        while waiting or running:
            fault = next((each for each in waiting if not any(map(each.conflicts_with, running))), None)
            if fault is None or len(running) == AT_ONCE:
                await asyncio.wait(running.values(), return_when=asyncio.FIRST_COMPLETED)
                running = {started: task for started, task in running.items() if not task.done()}
            else:
                waiting.remove(fault)
                on_start(fault)
                running[fault] = group.create_task(_inject(fault, injector, on_done))


async def _inject(fault, injector, on_done):
    log.info("%s begins", fault)
    try:
        async with asyncio.timeout(FAULT_DEADLINE_S):
            await KINDS[fault.kind][0](injector, fault.target, random.Random(fault.seed))
    except TimeoutError:
        raise Wedged(f"{fault} did not land and mend within {FAULT_DEADLINE_S} s: work has stopped flowing") from None
    log.info("%s is over", fault)
    on_done(fault)
