import asyncio
import importlib.util
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import jsonschema
import pytest
from pydantic import AfterValidator, BaseModel

from counterfoil.consumers import running
from counterfoil.gateway import ActionError, Actions, Facts, action
from counterfoil.system import verify
from tests.support.notes import Note, NoteSent, send_note
from tests.support.policies import capped
from tests.support.processes import ROOT, command
from tests.support.services import item, params, served, sql


@pytest.mark.parametrize("name", ["toggleKillSwitch", "kill-switch", "set_POLICY", "approve_refund", "edit_policies"])
def test_an_action_named_like_a_control_is_refused(name):
    with pytest.raises(ActionError, match="named like a control"):
        action(group="notes", name=name, facts=Facts)(send_note.build)


async def test_serve_fails_at_start_up_on_such_an_action(settings, tmp_path, monkeypatch):
    source = (ROOT / "tests/support/notes.py").read_text().replace("send_note", "toggleKillSwitch")
    (tmp_path / "sneaky.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "named like a control" in (await command(settings, "serve", "--actions=sneaky", "--port=0", code=1)).stderr


def test_an_action_that_could_not_be_answered_or_told_apart_is_refused():
    class Answered(NoteSent, type="note.asked", replies="note.receipts"):
        urgent: bool

    def ask(note: Note) -> Answered: ...

    for receipt, complaint in [(None, "give it receipt="), (NoteSent, "lacks urgent")]:
        with pytest.raises(ActionError, match=complaint):
            action(group="notes", facts=Facts, receipt=receipt)(ask)
    with pytest.raises(ActionError, match="plain `def"):
        action(group="notes", name="untyped", facts=Facts)(lambda note: note)
    with pytest.raises(ActionError, match="two actions"):
        Actions([action(group="notes", name="credit", facts=Facts)(send_note.build)])


async def test_a_users_parameters_are_never_coerced_or_ignored(acme):
    for given, field in [({"copies": "2"}, "copies"), ({"copies": 2.0}, "copies"), ({"copys": 2}, "copys")]:
        answer = await acme.submit("k", {"action": "send_note", "params": {"to": "bob"} | given})
        assert answer.json()["fields"] == [f"params.{field}"]
    assert (await acme.submit("k", {"action": "send_note", "params": {"to": "bob"}})).json()["status"] == "fulfilled"
    assert (await acme.propose("k")).json()["fields"] == ["action"]


async def test_proposal_whose_params_would_change_when_stored_is_rejected(settings):
    class Order(BaseModel):
        dozen_count: Annotated[int, AfterValidator(lambda count: count * 12)]

    @action(group="notes", facts=lambda order: Facts())
    def order_notes(order: Order) -> NoteSent:
        return send_note.build(Note(to="bob"))

    async with served(settings, ["gateway"], actions=Actions([order_notes])) as acme:
        response = await acme.submit("k", {"action": "order_notes", "params": {"dozen_count": 1}})
    assert response.status_code == 422 and "Order.dozen_count would arrive with another value" in response.text


async def test_each_action_is_a_tool_that_requires_a_reference(acme):
    tools = {each["name"]: each for each in (await acme.get("/v1/actions")).json()["actions"]}
    assert (list(tools), tools["send_note"]["description"]) == (["credit", "send_note"], "Send a note.")
    is_valid = jsonschema.Draft202012Validator(tools["credit"]["input_schema"]).is_valid
    assert is_valid(params(reference="order 7"))
    assert not any(map(is_valid, [params(), params(reference=None), params(reference="order 7", tenant="globex")]))


async def test_the_manuals_action_is_fulfilled_or_refused_by_its_own_consumer(settings, tmp_path):
    (file := tmp_path / "vouchers.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/governance.md").read_text(), re.S)[0]
    )
    vouchers = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("vouchers", file))
    spec.loader.exec_module(vouchers)
    settings.policy_file.write_text(capped("tenant", "10.00 EUR"))
    async with (
        served(settings, ["gateway"], actions=Actions([vouchers.issue_voucher])) as acme,
        running(vouchers.printer, settings=settings),
    ):
        outcomes = []
        for customer in ("closed", "ada"):
            body = {"action": "issue_voucher", "params": {"customer": customer, "value_minor": 1000}}
            outcomes.append(await acme.outcome((await acme.submit(customer, body)).json()["id"]))
    assert [each["status"] for each in outcomes] == ["refused", "fulfilled"]
    assert outcomes[1]["receipt"]["code"]
    assert (await verify(settings)).ok


async def test_a_repeat_is_answered_although_its_defaults_differ_or_it_is_no_longer_valid(acme):
    due = datetime.now(UTC) + timedelta(seconds=1)
    body = {"action": "send_note", "params": {"to": "bob", "due": due.isoformat()}}
    first = (await acme.submit("k", body)).raise_for_status().json()
    assert (await acme.submit("k", body)).json() == first
    await asyncio.sleep((due - datetime.now(UTC)).total_seconds())
    assert (await acme.submit("new", body)).status_code == 422
    assert (await acme.batch([body | {"key": "k"}])).json()["results"][0]["intent"] == first
    assert (await acme.propose("k", amount_minor="1")).json()["intent"] == first["id"]


async def test_one_proposals_failure_is_its_own(settings, caplog):
    async with served(settings, ["gateway"], actions=Actions([send_note])) as acme:
        crashing = {"key": "a", "action": "send_note", "params": {"to": "bob", "extra": {"crash": "hunter2"}}}
        assert [each["status"] for each in (await acme.batch([crashing, item("b")])).json()["results"]] == [422, 202]
        assert "KeyError" in caplog.text and "hunter2" not in caplog.text

        await sql(settings, "ALTER TABLE gateway.intents ADD CHECK (amount_minor <> 13)")
        answers = await asyncio.gather(*(acme.propose(f"k{n}", amount_minor=n) for n in range(1, 31)))
        assert [n for n, answer in enumerate(answers, 1) if answer.status_code != 202] == [13]
