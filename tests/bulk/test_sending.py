"""The command as a process, against the real gateway and ledger."""

import asyncio
import csv
import json
import os
import pty
import re
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
from datetime import UTC, date, datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest

from counterfoil.bulk import Credit, ResultFile, Run
from counterfoil.gateway import revoke_key, set_switch
from counterfoil.runtime import open_engine
from tests.support.kafka import publish
from tests.support.policies import ASK_ABOVE_500
from tests.support.processes import ROOT
from tests.support.services import credit_event, item, new_tenant, served, sql
from tests.support.waiting import eventually

HEADER = "key,account,amount,currency\n"
# Three batches, in which no two amounts are alike.
MANY = [Credit(number + 1, f"k-{number}", "alice", number, "EUR") for number in range(1, 2101)]
SUM = sum(credit.amount_minor for credit in MANY)


@pytest.fixture
def connect(monkeypatch, tmp_path):
    """Points the command at a tenant, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    async def connect(tenant):
        monkeypatch.setenv("COUNTERFOIL_URL", str(tenant.http.base_url))
        monkeypatch.setenv("COUNTERFOIL_TOKEN", tenant.keys["proposer"].key)
        for account in ("alice", "bob"):
            await tenant.open(account)

    return connect


@pytest.fixture
async def acme(settings, connect):
    settings.policy_file.write_text(ASK_ABOVE_500)
    async with served(settings) as tenant:
        await connect(tenant)
        yield tenant


def save(text):
    Path("credits.csv").write_text(text)


def results():
    with Path("credits.result.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def statuses():
    return Counter(row["status"] for row in results())


async def start(*options, stdin=DEVNULL, stderr=PIPE):
    arguments = "counterfoil", "credits", "import", "credits.csv", *options
    return await asyncio.create_subprocess_exec(*arguments, stdin=stdin, stdout=PIPE, stderr=stderr)


async def finish(process, code):
    printed, complained = (each.decode() for each in await process.communicate())
    assert process.returncode == code, printed + complained
    assert os.environ["COUNTERFOIL_TOKEN"] not in printed + complained
    return printed


async def carry_out(credits, wait_s=60):
    run = Run(credits)
    await run.carry_out(wait_s, asyncio.Event())
    return run


@asynccontextmanager
async def losing_answers(tenant, lose):
    """Stands before the gateway. `await lose(N)` says whether to cut the line in place of the Nth batch's answer."""
    batches = 0

    async def link(from_client, to_client):
        nonlocal batches
        from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", tenant.http.base_url.port)

        async def forward():
            while data := await from_client.read(65536):
                to_gateway.write(data)
            to_gateway.close()

        forwarding = asyncio.create_task(forward())
        before = b""
        while data := await from_gateway.read(65536):
            if b'{"results":' in before + data:
                batches += 1
                if await lose(batches):
                    break
            before = data[-10:]
            to_client.write(data)
        forwarding.cancel()
        to_client.close()
        to_gateway.close()

    server = await asyncio.start_server(link, "127.0.0.1", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTERFOIL_URL", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield
    server.close()


async def test_the_page_s_example_does_what_it_says(acme):
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/import.md").read_text(), re.DOTALL | re.MULTILINE))
    save(blocks["csv"])
    printed = await finish(await asyncio.create_subprocess_exec("sh", "-ec", blocks["sh"], stdout=PIPE, stderr=PIPE), 0)
    assert printed.endswith(blocks["text"])
    assert (await acme.balance("alice"), await acme.balance("bob")) == (2500, 12050)


async def test_each_row_gets_its_own_outcome_and_a_second_run_pays_nothing_again(acme):
    taken = await acme.credit("taken", amount_minor=1)
    await acme.credit("lost", account="@eve", amount_minor=500)
    await acme.open("carol", "USD")
    save(HEADER + "ok,alice,25,EUR\nlost,@eve,5,EUR\n\nbig,bob,900,EUR\nusd,carol,5,USD\ntaken,alice,7,EUR\n")
    report = json.loads(await finish(await start("--yes", "--json"), 1))
    assert (report["statuses"], report["repeats"]) == (statuses(), 1)
    ok, lost, big, usd, conflict = rows = results()
    assert [(row["row"], row["status"]) for row in rows] == [
        *(("2", "fulfilled"), ("3", "refused"), ("5", "awaiting_approval"), ("6", "denied"), ("7", "conflict"))
    ]
    assert (lost["account"], conflict["intent"]) == ("'@eve", taken["id"])
    assert "account" in lost["reason"] and "rule" in usd["reason"] and "amount_minor" in conflict["reason"]
    assert (await acme.outcome(ok["intent"]))["key"] == "ok"

    (await acme.act(big["intent"], "approve")).raise_for_status()
    assert "not paid again: 3" in await finish(await start("--yes"), 1)
    assert statuses() == {"fulfilled": 2, "refused": 1, "denied": 1, "conflict": 1}
    assert [row["intent"] for row in results()] == [row["intent"] for row in rows]
    assert (await acme.balance("alice"), await acme.balance("bob")) == (2501, 90000)


@pytest.mark.parametrize("is_confirmed", [True, False])
async def test_unknown_account_or_similar_key_stops_the_import_before_any_key_is_used(acme, settings, is_confirmed):
    await acme.credit("00123")
    await (await new_tenant(settings, acme.http)).open("eve")
    save(HEADER + "ok,alice,25,EUR\n123,alice,25,EUR\nb,eve,5,EUR\nc,bob,5,USD\n")
    controller, terminal = pty.openpty()
    process = await start("--json", *["--yes"] * is_confirmed, stdin=terminal)
    faults = json.loads(await finish(process, 1))["faults"]
    os.close(controller)
    os.close(terminal)
    assert [fault["row"] for fault in faults] == [3, 4, 5]
    expected = "from '00123', which was paid on 20", "'eve' does not exist", "'bob' holds EUR, not USD"
    assert all(text in fault["problem"] for text, fault in zip(expected, faults, strict=True)), faults
    assert await sql(settings, "SELECT operation FROM gateway.intents") == [("00123",)]
    assert not await asyncio.to_thread(Path("credits.result.csv").exists)


async def test_key_lookup_matches_zeros_and_case_within_one_tenant(acme, settings):
    async def look_up(tenant, keys):
        response = await tenant.http.post("/v1/lookups/keys", json={"keys": keys}, headers=tenant.headers())
        return {match["key"]: match["used_key"] for match in response.raise_for_status().json()["used_keys"]}

    used_keys = ["007", "r-8", "R-009-00", "01.10", "2.5", "3,50", "Both", "both", "BOTH", "40", "a0b"]
    (await acme.batch([item(key) for key in used_keys])).raise_for_status()
    expected = {"7": "007", "0007": "007", "R-08": "r-8", "r-9-0": "R-009-00", "1.1": "01.10", "2.50": "2.5"}
    expected |= {"3,5": "3,50"} | {key: key for key in used_keys}
    assert await look_up(acme, [*expected, "70", "4", "400", "ab", "r-9-"]) == expected
    assert await look_up(await new_tenant(settings, acme.http), list(expected)) == {}


async def test_row_paid_by_an_earlier_import_is_reported_with_its_payment_date(acme, settings):
    await acme.credit("old")
    await acme.credit("changed")
    await sql(settings, "UPDATE gateway.receipts SET received_at = $1", datetime(2026, 3, 4, 23, 30, tzinfo=UTC))
    credits = [Credit(2, "old", "alice", 2500, "EUR"), Credit(3, "changed", "alice", 1, "EUR"), MANY[0]]
    run = await carry_out(credits)
    assert [(outcome.status, outcome.paid_earlier_on) for outcome in run.outcomes] == [
        *(("fulfilled", date(2026, 3, 4)), ("conflict", None), ("fulfilled", None))
    ]
    save(HEADER + "old,alice,25,EUR\nnew,alice,1,EUR\n")
    assert "Paid earlier, and not by this run: 1, on 2026-03-04" in await finish(await start("--yes"), 0)
    assert [row["reason"] for row in results()] == ["paid earlier, on 2026-03-04, and not by this run", ""]
    assert await acme.balance() == 5101


async def test_a_key_that_the_ledger_had_from_elsewhere_is_a_conflict_and_no_invitation_to_use_another(acme, settings):
    await publish(settings, "credit.requested", credit_event(MANY[0].key, amount_minor=77))
    await eventually(acme.balance)
    assert (await carry_out(MANY[:1])).statuses() == {"conflict": 1}
    assert await acme.balance() == 77


async def test_a_terminal_is_asked_first_and_shown_progress(acme, settings, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    save(HEADER + "a,alice,25,EUR\n")

    async def answering(answer, code):
        keyboard, terminal = pty.openpty()
        process = await start(stdin=terminal, stderr=terminal)
        os.close(terminal)
        os.write(keyboard, answer)
        screen = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while shown := await asyncio.to_thread(os.read, keyboard, 65536):
                screen += shown
        os.close(keyboard)
        assert await process.wait() == code
        return screen.decode()

    assert "Send 25.00 EUR in 1 credit for the tenant acme? [y/N]" in await answering(b"\n", 1)
    assert await sql(settings, "SELECT count(*) FROM gateway.intents") == [(0,)]
    assert re.search(r"Settled.*1/1", await answering(b"y\n", 0))
    assert await acme.balance() == 2500


async def test_interrupted_runs_leave_true_results_and_the_last_pays_exactly_once(acme, settings):
    save(HEADER + "".join(f"{each.key},alice,{each.amount_minor / 100:.2f},EUR\n" for each in MANY))

    async def press_ctrl_c(_):
        process.send_signal(signal.SIGINT)
        # The signal must be heard before the answer.
        await asyncio.sleep(0.5)

    async with losing_answers(acme, press_ctrl_c):
        process = await start("--yes", "--json")
        assert json.loads(await finish(process, 1))["stopped_by"] == "interrupted"
    assert statuses() == {"pending": 1000, "not_sent": 1100}
    assert await sql(settings, "SELECT count(*) FROM gateway.intents") == [(1000,)]

    async def terminate_with_no_answer(batch):
        if batch == 2:
            process.terminate()
            await process.wait()
        return batch == 2

    async with losing_answers(acme, terminate_with_no_answer):
        process = await start("--yes")
        await finish(process, 1)
    assert [row["status"] for row in results()[1000:]] == ["unknown"] * 1000 + ["not_sent"] * 100

    assert json.loads(await finish(await start("--yes", "--json"), 0))["repeats"] == 2000
    assert statuses() == {"fulfilled": 2100}
    assert await acme.balance() == SUM


async def test_a_lost_answer_is_asked_for_again_and_an_outage_leaves_it_unknown(acme):
    async def all_but_the_second(batch):
        return batch != 2

    async with losing_answers(acme, all_but_the_second):
        run = await carry_out(MANY)
    assert "did not answer" in run.stopped_by
    assert all(outcome.intent for outcome in run.outcomes[:1000])
    assert [outcome.status for outcome in run.outcomes[1000:]] == ["unknown"] * 1000 + ["not_sent"] * 100
    assert (await carry_out(MANY)).statuses() == {"fulfilled": 2100}
    assert await acme.balance() == SUM


async def test_a_key_revoked_after_a_lost_answer_does_not_make_it_unsent(acme, settings):
    async def is_locked_out():
        return (await acme.get("/v1/key")).status_code == 401

    async def revoke(_):
        async with open_engine(settings) as engine:
            await revoke_key(engine, acme.keys["proposer"].id)
        await eventually(is_locked_out)
        return True

    source = Path("credits.csv")
    save(HEADER)
    async with losing_answers(acme, revoke):
        assert ResultFile(source).write(await carry_out(MANY[:1]), ",")
    assert statuses() == {"unknown": 1}
    # Nor does a later run that cannot send at all.
    assert not ResultFile(source).write(await carry_out(MANY[:1]), ",")
    assert statuses() == {"unknown": 1}


async def test_the_wait_ends_with_the_ledger_down_and_a_kill_switch_spends_no_key(settings, connect):
    async with served(settings, ["gateway"]) as tenant, open_engine(settings) as engine:
        await connect(tenant)
        await set_switch(engine, True, actor="test", reason="drill")
        [turned_away] = (await carry_out(MANY[:1])).outcomes
        assert turned_away.status == "not_sent" and "may pass later" in turned_away.reason
        await set_switch(engine, False, actor="test", reason="drill")
        assert (await carry_out(MANY[:3], wait_s=0.2)).statuses() == {"pending": 3}
