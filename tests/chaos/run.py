"""One run from start to verdict: servers, processes, load and faults, then settling and checking."""

import asyncio
import logging
import time
from collections import Counter

from counterfoil.local import LocalServerError
from tests.chaos import evidence, schedule
from tests.chaos.callers import ACCOUNTS, LATE_ACCOUNT, Callers, http_client
from tests.chaos.checker import check
from tests.chaos.faults import Injector
from tests.chaos.fleet import COMMANDS, CONSUMERS, Fleet
from tests.chaos.journal import Journal, outcome_of
from tests.chaos.payers import Payer
from tests.chaos.producers import Producers
from tests.chaos.schedule import Wedged
from tests.chaos.site import Site, in_thread

log = logging.getLogger("chaos")

PHASE_DEADLINE_S = 300


class Run:
    def __init__(self, options, directory):
        self._options = options
        self._journal = Journal()
        self._site = Site(directory, options.brokers, options.seed)
        self._fleet = Fleet(self._site, self._journal, options.copies, options.broken)
        self._producers = Producers(self._site, self._journal, options.seed)
        self._landed = Counter()

    async def report(self):
        began, found = time.monotonic(), None
        async with self._site.running(), http_client() as http:
            try:
                await self._watched(Callers(http, self._site, self._fleet, self._journal, self._options.seed))
            finally:
                self._fleet.kill_all()
            # In a system that is stuck, every message in flight would be reported as lost.
            if not self._journal.violations.keys() & {"unsettled", "crashed"}:
                found = await self._check()
        return self._summary(found, time.monotonic() - began)

    async def _watched(self, callers):
        try:
            async with asyncio.TaskGroup() as tasks:
                watch, lag = map(tasks.create_task, (self._fleet.watch(), self._site.banks.lag_in_spells()))
                await self._exercise(tasks, callers)
                watch.cancel()
                lag.cancel()
        except* Wedged as errors:
            self._note("unsettled", errors)
        except* LocalServerError as errors:
            self._note("crashed", errors)

    def _note(self, kind, error):
        if isinstance(error, ExceptionGroup):
            for each in error.exceptions:
                self._note(kind, each)
        else:
            self._journal.violation(kind, str(error))

    async def _exercise(self, tasks, callers):
        options = self._options
        await _phase("starting the processes", self._fleet.restore(*COMMANDS))
        await _phase("opening the accounts", callers.open_accounts(ACCOUNTS))
        payer = Payer(callers, self._journal, options.seed)
        load = [tasks.create_task(each.run()) for each in (callers, payer, self._producers)]
        await _phase("waiting for work to flow", self._flowing())
        faults, started = schedule.draw(options.seed, options.faults, options.kinds), []

        def on_start(fault):
            started.append(fault)
            callers.quota = options.operations * len(started) // len(faults)
            if len(started) == len(faults) // 2 + 1:
                load.append(tasks.create_task(callers.open_accounts([LATE_ACCOUNT])))

        injector = Injector(self._site, self._fleet, self._producers, callers)
        await schedule.inject(faults, injector, on_start, lambda fault: self._landed.update([fault.kind]))

        # Last, so that no later restart can hide a process that an outage left stuck.
        for outage in (injector.postgres_outage, injector.kafka_outage) if options.outage else ():
            await _phase(outage.__name__, outage(options.outage))
            self._landed.update([outage.__name__])
            await _phase("waiting for work to flow", self._site.proxy.next_write("steps."))

        callers.quota = options.operations
        callers.finishing = self._producers.finishing = True
        await _phase("finishing the load", asyncio.wait(load))
        await _phase("settling", evidence.settle(self._site))
        await _phase("asking for every outcome", callers.ask_for_every_outcome())
        await _phase("asking after every payout", payer.ask_for_every_outcome())
        await _phase("stopping the processes", self._fleet.terminate_all(*COMMANDS))

    async def _flowing(self):
        await asyncio.gather(*(self._site.proxy.next_write(f"{role}.") for role in CONSUMERS))

    async def _check(self):
        log.info("checking")
        with self._fleet.command("verify", "verify") as verify:
            async with asyncio.timeout(PHASE_DEADLINE_S):
                found = await evidence.gather(self._site, self._producers.models)
            if await in_thread(verify.wait, PHASE_DEADLINE_S) != 0:
                self._journal.violation("verify_failed", verify.log_tail())
        for kind, detail in check(self._journal, found):
            self._journal.violation(kind, detail)
        return found

    def _summary(self, found, seconds):
        credits = self._journal.credits.values()
        outcomes = Counter(outcome_of(credit.receipt) if credit.receipt else "unknown" for credit in credits)
        load = {"steps sent": len(self._journal.steps)} | self._journal.tally
        if found:
            load["steps handled on a retry"] = sum(attempt > 1 for *_, attempt in found.handled_steps)
            load["steps of an added type"] = sum(step.version > 1 for step in self._journal.steps.values())
            load["keys that changed partition"] = found.count_moved_keys()
            load["payouts sent again"] = sum(sends > 1 for sends in found.sends.values())
            load["attempts reclaimed"] = found.reclaimed
        return {
            "seed": self._options.seed,
            "brokers": self._options.brokers,
            "seconds": round(seconds),
            "faults": dict(sorted(self._landed.items())),
            "operations": dict(outcomes.most_common()),
            "payouts": dict(Counter(each.status or "unknown" for each in self._journal.payouts.values()).most_common()),
            "duplicates absorbed": found.duplicates if found else {},
            "load": dict(sorted(load.items())),
            "violations": dict(self._journal.violations),
        }


async def _phase(name, work):
    log.info(name)
    try:
        async with asyncio.timeout(PHASE_DEADLINE_S):
            await work
    except TimeoutError:
        raise Wedged(f"{name} took over {PHASE_DEADLINE_S} s") from None
