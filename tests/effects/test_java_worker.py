"""examples/java-worker against the real gateway, with no Python provider."""

from dataclasses import replace

import psutil
import pytest

from counterfoil.gateway import Actions
from counterfoil.local import ChildProcess, java_program
from counterfoil.runtime import transaction
from counterfoil.testing import FaultyProvider
from tests.support import bank
from tests.support.processes import ROOT
from tests.support.services import served, sql
from tests.support.waiting import eventually

AWKWARD = {"text": 'é😀 "$1" \\u0041 \n\0' * 1000, "list": [2**63 - 1, -0.5, True, None, {}, []]}

# Each heartbeat takes longer than the interval between two, which is a quarter of the lease.
DELAY_HEARTBEATS = """
DO $$ BEGIN
    CREATE FUNCTION delay_heartbeat() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(1.05); RETURN NEW; END';
    CREATE TRIGGER delay_heartbeat BEFORE UPDATE ON counterfoil.effects FOR EACH ROW
    WHEN (OLD.state = 'dispatching' AND NEW.state = 'dispatching') EXECUTE FUNCTION delay_heartbeat();
END $$
"""


@pytest.fixture
def faulty():
    with FaultyProvider(deduplicates=False, result=lambda _: AWKWARD) as provider:
        yield provider


@pytest.fixture
def settings(settings):
    """A lease that leaves a JVM on a loaded machine time to renew it."""
    return settings.model_copy(update={"lease_s": 4})


@pytest.fixture
async def acme(settings, monkeypatch):
    # Longer than the lease, so that a silent call lasts only by its heartbeats.
    monkeypatch.setattr(bank.Payout, "terms", replace(bank.Payout.terms, deadline_s=settings.lease_s + 1))
    async with served(settings, ["gateway"], actions=Actions([bank.pay_out])) as tenant:
        yield tenant


@pytest.fixture
async def worker(acme, faulty, tmp_path):
    command = [java_program(jdk=True), "-XX:TieredStopAtLevel=1", ROOT / "examples/java-worker/Worker.java"]
    variables = {"COUNTERFOIL_URL": str(acme.http.base_url), "COUNTERFOIL_WORKER_TOKEN": acme.keys["worker"].key}
    with ChildProcess(command, log=tmp_path / "worker.log", env=variables | {"BANK_URL": faulty.url}) as process:
        await logged(process, "started")
        yield process


async def logged(worker, words):
    async def there():
        worker.require_running()
        return words in worker.log_tail()

    await eventually(there, f"the worker to log {words!r}")


async def proposed(tenant, key, **params):
    return (await tenant.submit(key, {"action": "pay_out", "params": params})).raise_for_status().json()["id"]


async def noted(tenant, id, stage):
    async def there():
        return [each for each in await tenant.trace(id) if each["stage"] == stage]

    return (await eventually(there, stage))[0]


async def test_it_reports_a_success_a_refusal_and_a_timeout_that_a_look_up_settles(settings, acme, worker, faulty):
    faulty.script("normal", "refuses")
    paid = await acme.outcome(await proposed(acme, "paid", amount_minor=2**53 + 1))
    assert (paid["status"], paid["receipt"]["result"]) == ("fulfilled", AWKWARD)
    assert faulty.effects[0].body == b'{"amount_minor":9007199254740993}'

    declined = await acme.outcome(await proposed(acme, "declined"))
    assert (declined["status"], declined["receipt"]["code"]) == ("refused", "declined")

    faulty.script("rate_limits", "stays_pending")
    returned = await proposed(acme, "returned")
    faulty.fail_key((await noted(acme, returned, "PENDING"))["external_key"])
    assert (await acme.outcome(returned))["receipt"]["code"] == "returned"
    assert (await acme.stages(returned))[-5:] == ["DISPATCHING", "NOT_SENT", "DISPATCHING", "PENDING", "REFUSED"]

    faulty.script("times_out_after_applying")
    await sql(settings, DELAY_HEARTBEATS)
    silent = await proposed(acme, "silent")
    assert (await acme.outcome(silent))["status"] == "fulfilled"
    assert (await acme.stages(silent))[-5:] == ["DISPATCHING", "UNKNOWN", "RECONCILING", "RECONCILED", "SUCCEEDED"]
    assert "no answer in time" in str(await noted(acme, silent, "UNKNOWN"))
    assert (len(faulty.requests), len(faulty.effects)) == (5, 2)


async def test_stopped_past_its_lease_it_cannot_complete_and_carries_on(acme, worker, faulty):
    def stop_it_then_answer(_):
        worker.pause()
        faulty.behaviour = lambda _: "normal"
        return "normal"

    faulty.behaviour = stop_it_then_answer
    id = await proposed(acme, "stopped")
    assert (await noted(acme, id, "UNKNOWN"))["actor"] == "scanner"
    worker.resume()
    await logged(worker, "no longer ours")
    assert (await acme.outcome(id))["status"] == "fulfilled"
    assert (await acme.stages(id))[-4:] == ["UNKNOWN", "RECONCILING", "RECONCILED", "SUCCEEDED"]
    assert len(faulty.requests) == 1
    assert (await acme.outcome(await proposed(acme, "next")))["status"] == "fulfilled"


async def test_a_refused_or_overdue_heartbeat_cancels_the_call(settings, engine, acme, worker, faulty, monkeypatch):
    monkeypatch.setattr(bank.Payout, "terms", replace(bank.Payout.terms, deadline_s=600))
    faulty.behaviour = lambda _: "times_out_before_applying"

    async def calling():
        return any(faulty.url.endswith(f":{each.raddr.port}") for each in connections() if each.raddr)

    async def hung_up():
        return not await calling()

    connections = psutil.Process(worker.pid).net_connections
    await proposed(acme, "refused")
    await eventually(calling)
    await sql(settings, "UPDATE counterfoil.effects SET fence = fence + 1")
    await logged(worker, "a heartbeat was refused")
    await eventually(hung_up)

    await proposed(acme, "overdue")
    await eventually(calling)
    async with transaction(engine) as driver:
        await driver.execute("SELECT FROM counterfoil.effects FOR UPDATE")
        await logged(worker, "a heartbeat was overdue")
        await eventually(hung_up)
