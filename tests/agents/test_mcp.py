"""`counterfoil mcp`, started as docs/agents.md says, between the SDK's client and a real gateway."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters

from counterfoil.gateway import Actions
from tests.support.kafka import publish
from tests.support.notes import send_note
from tests.support.policies import ASK_ABOVE_500, allow_everything
from tests.support.processes import ROOT
from tests.support.services import credit_event, params, served, sql
from tests.support.waiting import eventually

EXAMPLE = json.loads(re.search(r"```json\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[1])
CONFIGURATION = EXAMPLE["mcpServers"]["counterfoil"]
PROGRAM = str(Path(sys.executable).with_name(CONFIGURATION["command"]))


def variables(tenant, role="proposer", url=None):
    values = {"COUNTERFOIL_URL": url or str(tenant.http.base_url), "COUNTERFOIL_TOKEN": tenant.keys[role].key}
    return {name: values[name] for name in CONFIGURATION["env"]}


def agent_of(tenant, *options, url=None, mode="auto"):
    arguments = [*CONFIGURATION["args"], *(options or ("--wait", "45"))]
    return Client(StdioServerParameters(command=PROGRAM, args=arguments, env=variables(tenant, url=url)), mode=mode)


async def call(agent, tool, arguments):
    """The result, after the checks that hold for every one."""
    answer = await agent.call_tool(tool, arguments)
    result = answer.structured_content
    assert json.loads(answer.content[0].text) == result
    assert answer.is_error == (result["outcome"] == "not_done")
    assert result["message"].startswith("DONE") == (result["outcome"] == "done") == (result["status"] == "fulfilled")
    if result["outcome"] == "open":
        assert "repeat this same call" in result["message"] and "Never use a new reference" in result["message"]
    return result


async def credit(agent, reference, **changes):
    return await call(agent, "credit", params(reference=reference, **changes))


def state(result):
    return result["outcome"], result["status"]


async def test_a_repeated_call_gets_the_same_receipt_from_any_process(acme, settings):
    async with agent_of(acme) as one, agent_of(acme, "--wait", "45", "--model", "other", mode="legacy") as other:
        first = await credit(one, "Order 42")
        assert (first["outcome"], first["receipt"]["balance_minor"]) == ("done", 2500)
        spellings = ["Order 42", " ORDER  42", "\N{FULLWIDTH LATIN SMALL LETTER O}rder 42"]
        repeats = await asyncio.gather(*(credit(agent, each) for agent in (one, other) for each in spellings))
        assert repeats == [first] * 6

        changed = await credit(other, "order 42", amount_minor=9000)
        assert state(changed) == ("not_done", "conflict") and "amount_minor" in changed["reason"]
        assert await call(other, "credit", changed["earlier_params"]) == first

        racing = await asyncio.gather(
            credit(one, "order 43", amount_minor=1), credit(other, "Order 43", amount_minor=1)
        )
        assert racing[0] == racing[1] != first
    assert await acme.balance() == 2501
    intent = await acme.outcome(first["intent"])
    assert (intent["model"], intent["prompt_revision"]) == ("anthropic/claude-sonnet", "support-v7")
    # Pinned: another derivation would pay again for every reference that was used before an upgrade.
    assert intent["key"] == "mcp:credit:59096d5ad4f7817da522986575e827c4"


async def test_reworded_reference_needs_approval_and_ledger_conflict_is_reported_as_conflict(acme, settings):
    async with agent_of(acme) as agent:
        first = await credit(agent, "1042")
        for reference in ("#1042", "Order 1042"):
            reworded = await credit(agent, reference)
            assert state(reworded) == ("open", "awaiting_approval") and "another reference" in reworded["reason"]
        assert (first["outcome"], await acme.balance()) == ("done", 2500)

        key = "mcp:credit:59096d5ad4f7817da522986575e827c4"
        await publish(settings, "credit.requested", credit_event(key, amount_minor=1))
        await eventually(lambda: sql(settings, "SELECT FROM gateway.receipts HAVING count(*) = 2"))
        conflict = await credit(agent, "order 42", amount_minor=7)
        assert state(conflict) == ("conflict", "conflict") and conflict["message"].startswith("CONFLICT")


async def test_the_model_chooses_only_an_action_its_parameters_and_a_reference(settings):
    async with served(settings, actions=Actions([send_note])) as acme, agent_of(acme) as agent:
        await acme.open()
        tools = {tool.name: tool.input_schema for tool in (await agent.list_tools()).tools}
        offered = (await acme.get("/v1/actions")).json()["actions"]
        assert tools == {action["name"]: action["input_schema"] for action in offered}
        assert set(tools) == {"credit", "send_note"}
        with pytest.raises(MCPError, match="no such tool"):
            await agent.call_tool("approve", {"reference": "order-1"})

        mistakes = [
            *({name: "mine"} for name in ("key", "tenant", "model", "prompt_revision", "evidence", "action")),
            *({"amount_minor": amount} for amount in (25.0, 25.5, "2500", True, None, 2**63, 0)),
            *({"reference": reference} for reference in (None, 42, "", " \t", "x" * 256)),
        ]
        for mistake in mistakes:
            result = await call(agent, "credit", params(reference="order-1") | mistake)
            assert state(result) == ("not_done", "invalid") and next(iter(mistake)) in result["reason"]
        assert (await call(agent, "credit", None))["status"] == "invalid"
        assert (await credit(agent, "order-1", account="x" * 100_000))["status"] == "invalid"
        assert await sql(settings, "SELECT count(*) FROM gateway.intents") == [(0,)]

        paid = await credit(agent, "order-1", amount_minor=2**53 + 1)
        assert paid["receipt"]["balance_minor"] == 2**53 + 1
        note = {"to": "alice", "nonce": "0" * 32}
        noted = await call(agent, "send_note", note | {"reference": "order-1"})
        assert noted["outcome"] == "done" and noted["intent"] != paid["intent"]
        assert await call(agent, "send_note", note | {"reference": "ORDER-1"}) == noted


async def test_every_decision_is_told_apart_from_success_and_failure(acme, settings, tmp_path):
    settings.policy_file.write_text(ASK_ABOVE_500)
    async with agent_of(acme) as agent:
        endings = {"approve": ("done", "fulfilled"), "reject": ("not_done", "denied")}
        for verb, ending in (endings | {"cancel": ("not_done", "cancelled")}).items():
            waiting = await credit(agent, verb, amount_minor=60_000)
            assert state(waiting) == ("open", "awaiting_approval")
            role = "proposer" if verb == "cancel" else "approver"
            (await acme.act(waiting["intent"], verb, role, reason="looked into it")).raise_for_status()
            assert state(await credit(agent, verb, amount_minor=60_000)) == ending

        denied = await credit(agent, "dollars", currency="USD")
        assert state(denied) == ("not_done", "denied") and denied["reason"] and denied["intent"]
        refused = await credit(agent, "stranger", account="nobody")
        assert state(refused) == ("not_done", "refused") and refused["receipt"]["reason"]

        settings.policy_file.write_text("shadow: [credits]" + ASK_ABOVE_500)
        assert state(await credit(agent, "shadow")) == ("recorded_only", "shadowed")

        settings.policy_file.unlink()
        assert state(await credit(agent, "later")) == ("open", "paused")
        allow_everything(tmp_path)
        for on, expected in ((True, ("open", "paused")), (False, ("done", "fulfilled"))):
            switch = {"on": on, "reason": "drill"}
            await acme.http.post("/v1/kill-switch", json=switch, headers=acme.headers("operator"))
            assert state(await credit(agent, "later")) == expected
    assert await acme.balance() == 62_500


@asynccontextmanager
async def spoiling_proxy(port, answers):
    """Every request reaches the gateway. If `answers` has its method, the caller gets that answer instead."""

    async def link(from_agent, to_agent):
        from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", port)
        method = None

        async def forward():
            nonlocal method
            while data := await from_agent.read(65536):
                method = start[0] if (start := re.match(rb"GET|POST", data)) else method
                to_gateway.write(data)
            to_gateway.close()

        forwarding = asyncio.create_task(forward())
        while (data := await from_gateway.read(65536)) and method not in answers:
            to_agent.write(data)
        if data:
            to_agent.write(answers[method])
        to_agent.close()
        await forwarding

    async with await asyncio.start_server(link, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def http(status, body):
    return f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def test_no_outcome_is_never_a_failure_and_repeating_pays_once(settings):
    answers = {}
    async with (
        served(settings, ["gateway"]) as acme,
        spoiling_proxy(acme.http.base_url.port, answers) as url,
        agent_of(acme, "--wait", "1", url=url) as agent,
    ):
        await acme.open()
        problems = {503: "unavailable", 500: "internal", 401: "unauthorized"}
        for answers[b"POST"] in (
            *(b"", http(202, "{}")[:-1], http(200, "Welcome"), http(403, "<h1>Forbidden</h1>"), http(502, "")),
            *(http(status, json.dumps({"code": code, "detail": "no"})) for status, code in problems.items()),
        ):
            assert state(await credit(agent, "order-1")) == ("open", "unknown")
        for status in ("held", "from_a_later_version"):
            intent = {"id": "1", "status": status, "params": {}, "receipt": None, "decision": {}}
            answers[b"POST"] = http(202, json.dumps(intent))
            assert state(await credit(agent, "order-1")) == ("open", status)

        answers.clear()
        pending = await credit(agent, "order-1")
        assert state(pending) == ("open", "pending")
        answers[b"GET"] = b""
        assert await credit(agent, "order-1") == pending

        answers.clear()
        async with served(settings, ["ledger"]):
            await acme.outcome(pending["intent"])
        assert state(await credit(agent, "order-1")) == ("done", "fulfilled")
        assert await acme.balance() == 2500


async def complaint(environment, *command):
    finished = await asyncio.to_thread(
        subprocess.run, command or [PROGRAM, "mcp"], env=environment, input="", capture_output=True, text=True
    )
    assert (finished.returncode, finished.stdout) == (1, "")
    [line] = finished.stderr.splitlines()
    assert "cf_" not in line
    return line


async def test_it_starts_only_with_a_gateway_and_a_proposers_key(acme):
    good = variables(acme)
    for role in ("approver", "operator"):
        assert f"has the role {role}" in await complaint(variables(acme, role))
    assert "unknown, revoked" in await complaint(good | {"COUNTERFOIL_TOKEN": "cf_wrong"})
    assert "COUNTERFOIL_TOKEN must be set" in await complaint(good | {"COUNTERFOIL_TOKEN": "cf_two\nlines"})
    assert "COUNTERFOIL_URL must be set" in await complaint({})
    assert "COUNTERFOIL_URL: Invalid" in await complaint(good | {"COUNTERFOIL_URL": "http://127.0.0.999"})
    async with spoiling_proxy(acme.http.base_url.port, {b"GET": b""}) as url:
        assert "did not answer" in await complaint(variables(acme, url=url))


async def test_a_missing_extra_gives_the_install_command():
    without_sdk = "import sys; sys.modules['mcp'] = None; from counterfoil.cli import main; main()"
    assert 'pip install ".[mcp]"' in await complaint({}, sys.executable, "-c", without_sdk, "mcp")
