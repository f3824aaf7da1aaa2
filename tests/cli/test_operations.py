"""The operator's commands, as processes."""

import base64
import json
import signal

import pytest
from pydantic import SecretStr

from counterfoil.runtime import LIBRARY_SCHEMA, open_engine
from tests.support.kafka import event, publish, read_topic
from tests.support.processes import command, counterfoil_process
from tests.support.sending import commit, orders
from tests.support.shop import billing, caught_up, deliver, effects, move_group, order, prepare

BILLING = "tests.support.shop:billing"
HOSTILE = b'\x1b[2J[bold]{"\xff'


@pytest.fixture(autouse=True)
async def shop(engine, settings):
    await prepare(engine, settings)


async def report(settings, *arguments, code=0):
    return json.loads((await command(settings, *arguments, "--json", code=code)).stdout)


async def test_a_dead_letter_is_listed_shown_retried_and_dismissed(engine, settings):
    await deliver(engine, settings, billing, event("order", "[red]1", HOSTILE, key="a"), order("a", 2))
    (letter,) = await report(settings, "dead-letters", "list")
    assert (letter["operation"], letter["cause"], letter["behind"]) == ("[red]1", "unreadable", 1)
    assert base64.b64decode((await report(settings, "dead-letters", "show", letter["id"]))["value"]) == HOSTILE
    shown = (await command(settings, "dead-letters", "show", letter["id"])).stdout
    assert '\\x1b[2J[bold]{"\\xff' in shown and "[red]1" in shown

    assert "say which" in (await command(settings, "dead-letters", "dismiss", code=1)).stderr
    assert await report(settings, "dead-letters", "retry", "--cause", "unreadable") == {"retried": [letter["id"]]}
    assert await report(settings, "dead-letters", "dismiss", letter["id"], code=1) == {"dismissed": []}
    await deliver(engine, settings, billing)
    assert await report(settings, "dead-letters", "dismiss", letter["id"]) == {"dismissed": [letter["id"]]}
    await deliver(engine, settings, billing)
    assert await effects(engine) == ["a-2"]


async def test_an_id_names_one_dead_letter_across_two_databases(engine, settings, servers):
    second = settings.model_copy(
        update={
            "database_url": SecretStr(servers.create_database(settings.group_prefix[:-1] + "b")),
            "group_prefix": "b",
        }
    )
    both = settings.model_copy(update={"ledger_database_url": second.database_url})
    await deliver(engine, settings, billing, event("order", "1", b"{"))
    async with open_engine(second) as other:
        await LIBRARY_SCHEMA.migrate(other)
        await deliver(other, second, billing)
    assert await report(both, "dead-letters", "dismiss", "ledger-1") == {"dismissed": ["ledger-1"]}
    assert [letter["id"] for letter in await report(both, "dead-letters", "list")] == ["1"]


async def test_status_gives_backlog_lag_and_parked_counts(engine, settings):
    await deliver(engine, settings, billing, event("order", "1", b"{", key="a"), order("a", 2))
    await publish(settings, "orders", order("b", 1))
    await commit(engine, orders("c", 1, 2, 3))
    main = (await report(settings, "status", "--stall-timeout", "0"))["databases"]["main"]
    assert main["outbox"]["backlog"] == 3 and main["outbox"]["oldest_unsent_s"] > 0
    assert sum(each["lag"] for each in main["partitions"]) == 1
    assert [(each["owner"], each["waiting"], each["dead"]) for each in main["parked"]] == [("billing", 1, 1)]
    stalled = await command(settings, "status", "--stall-timeout", "0.5", code=1)
    assert "relay: nobody" in stalled.stdout
    assert "relay makes no progress: 3 messages are unsent" in stalled.stderr
    assert "billing makes no progress: 1 records are unread" in stalled.stderr


async def test_status_fails_on_a_stopped_partition_until_seek_settles_it(engine, settings, tmp_path):
    await deliver(engine, settings, billing, *(order("a", n, partition=n) for n in range(3)))
    await publish(settings, "orders", *(order("b", n, partition=n) for n in range(3)))
    await move_group(settings, 2)
    with counterfoil_process(settings, tmp_path, "run", BILLING) as run:
        run.wait_until(lambda: run.log_tail().count("stopped reading") == 3, timeout_s=60)
        assert "counterfoil seek" in (await command(settings, "status", code=1)).stderr
        assert len((await report(settings, "seek", "billing", "--to", "position"))["moves"]) == 3
        await caught_up(engine, settings)
    assert len(await effects(engine)) == 6


async def test_replay_reports_its_counts_and_rebuild_refuses_a_consumer_with_effects(engine, settings):
    await deliver(engine, settings, billing, order("a", 1), order("a", 2, operation="a-1"))
    counts = await report(settings, "replay", BILLING, "--from", "beginning", "--dry-run")
    assert [counts[name] for name in ("applied", "duplicate", "refused", "conflicting")] == [0, 1, 0, 1]
    assert "not a projection" in (await command(settings, "rebuild", BILLING, code=1)).stderr
    assert "no time zone" in (await command(settings, "replay", BILLING, "--from", "2027-01-01", code=1)).stderr


async def test_sigterm_acknowledges_and_leaves_the_group_without_waiting_for_the_session(engine, settings, tmp_path):
    patient = settings.model_copy(update={"session_timeout_s": 1800, "lease_s": 3600})
    await publish(settings, "orders", order("a", 1))
    with counterfoil_process(patient, tmp_path, "run", BILLING) as run:
        await read_topic(settings, "answers", 1)
        run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 0
    await deliver(engine, settings, billing, order("a", 2))
    assert len(await read_topic(settings, "answers")) == 2


@pytest.mark.parametrize(
    ("target", "complaint"),
    [("billing", "MODULE:NAME"), ("no.such:name", "could not import"), ("tests.support.shop:Order", "no Consumer")],
)
async def test_a_wrong_target_is_one_line(settings, target, complaint):
    (line,) = (await command(settings, "run", target, code=1)).stderr.splitlines()
    assert complaint in line
