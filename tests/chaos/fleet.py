"""The product's processes, each started through the real command line."""

import asyncio
import sys
from dataclasses import dataclass
from itertools import count

from counterfoil.local import ChildProcess, free_port
from tests.chaos.steps import VERSION_VARIABLE
from tests.support.processes import ROOT, environment

COMMANDS = {
    "gateway": ("serve", "gateway", "--no-relay", "--actions", "tests.chaos.payouts"),
    "ledger": ("serve", "ledger", "--no-relay"),
    "steps": ("run", "tests.chaos.steps:steps", "--no-relay"),
    "relay": ("relay",),
    "ledger-relay": ("relay", "--ledger"),
}
CONSUMERS = ("gateway", "ledger", "steps")
RELAYS = ("relay", "ledger-relay")

DRAIN_DEADLINE_S = 60
POLL_S = 0.05


@dataclass(eq=False)
class Member:
    role: str
    name: str
    port: int
    process: ChildProcess
    must_live: bool = False


class Fleet:
    def __init__(self, site, journal, copies, broken):
        self._site = site
        self._journal = journal
        self._copies = copies
        self._launcher = ("tests.chaos.broken", ",".join(broken)) if broken else ("counterfoil.cli",)
        self._numbers = count(1)
        self._members = []

    def members(self, role):
        return [each for each in self._members if each.role == role and each.must_live]

    def get_member(self, name):
        return next(member for member in self._members if member.name == name)

    def gateway_urls(self):
        started = (each for each in self._members if each.name in self._site.proxy.at_work)
        return [f"http://127.0.0.1:{each.port}" for each in started if each.role == "gateway"]

    def command(self, name, *arguments, fault=None):
        site = self._site
        variables = environment(site.settings) | {
            "COUNTERFOIL_DATABASE_URL": site.proxy.url(site.urls["main"], name),
            "COUNTERFOIL_LEDGER_DATABASE_URL": site.proxy.url(site.urls["ledger"], name),
            "COUNTERFOIL_FAULT": fault,
            VERSION_VARIABLE: str(site.steps_version),
            **site.banks.variables,
            # Hundreds of starts must not each compile every import.
            "PYTHONDONTWRITEBYTECODE": None,
        }
        command = [sys.executable, "-m", *self._launcher, *arguments]
        return ChildProcess(command, name=name, log=site.directory / "logs" / f"{name}.log", env=variables, cwd=ROOT)

    async def start(self, role, fault=None):
        """One more process, once it is at work. A start that finds PostgreSQL down exits, and is made again."""
        while True:
            name, port = f"{role}.{next(self._numbers)}", free_port()
            arguments = COMMANDS[role] + (("--port", str(port)) if COMMANDS[role][0] == "serve" else ())
            restarts = self._site.postgres_restarts
            member = Member(role, name, port, self.command(name, *arguments, fault=fault))
            self._members.append(member)
            while name not in self._site.proxy.at_work and member.process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            if name in self._site.proxy.at_work:
                member.must_live = fault is None
                return member
            self._members.remove(member)
            if self._site.postgres_up.is_set() and restarts == self._site.postgres_restarts:
                raise member.process.failure("did not start")
            await self._site.postgres_up.wait()

    async def restore(self, *roles):
        """Bring these roles back to their number of copies."""
        missing = [role for role in roles for _ in range(self._copies - len(self.members(role)))]
        async with asyncio.TaskGroup() as starts:
            for role in missing:
                starts.create_task(self.start(role))

    async def exit_of(self, member):
        member.must_live = False
        while (status := member.process.poll()) is None:  # noqa: ASYNC110 - a child sends no signal to this loop
            await asyncio.sleep(POLL_S)
        self._members.remove(member)
        return status

    async def signal(self, member, number):
        """Send a signal that ends the process, and return its exit status."""
        member.process.send_signal(number)
        return await self.exit_of(member)

    async def terminate(self, member):
        member.must_live = False
        status = await asyncio.to_thread(member.process.stop, DRAIN_DEADLINE_S)
        self._members.remove(member)
        if status != 0:
            self._journal.violation("unclean_exit", f"{member.name} ended with status {status} after SIGTERM")

    async def terminate_all(self, *roles):
        await asyncio.gather(*(self.terminate(member) for role in roles for member in self.members(role)))

    async def watch(self):
        """Raise as soon as a process ends that no fault was aimed at."""
        while True:
            for member in self._members:
                if member.must_live:
                    member.process.require_running()
            await asyncio.sleep(5 * POLL_S)

    def kill_all(self):
        for member in self._members:
            member.process.kill()
